//===- TraceFile.h - One trace from those of all ranks ----------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_TRACEFILE_H
#define COMMFUSE_TOOLS_RUN_TRACEFILE_H

#include "Participant.h"

namespace commfuse::run {

/// Memory that rank 0 fills, and that the process which started it reads.
class TraceFile {
public:
  explicit TraceFile(int ranks);

  /// Collective. Ends the trace of `rank`, whose number is `index`.
  void collect(CommfuseRank *rank, int index, Participant &member) const;

  Mapping read() const;

private:
  void writeAt(size_t offset, std::string_view text) const;

  int ranks;
  FileDescriptor file;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_TRACEFILE_H
