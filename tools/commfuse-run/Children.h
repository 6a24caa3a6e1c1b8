//===- Children.h - Processes that do not outlive this one ------*- C++ -*-===//
//
// All work that could hang or crash happens in children, and this process only
// watches them. It is then always able to report and to clean up.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_TOOLS_RUN_CHILDREN_H
#define COMMFUSE_TOOLS_RUN_CHILDREN_H

#include "Support.h"

#include <functional>
#include <map>

namespace commfuse::run {

/// Ends the tool with a status of its own. An empty message has been printed
/// by another program.
struct Exit {
  int status;
  std::string message;
};

/// The whole of a `main`: runs `work`, prints what it throws, and returns the
/// exit status. Meanwhile SIGINT, SIGTERM and SIGHUP only make the next
/// `checkInterrupted` or `Children::wait` throw an Exit.
int runTool(const char *name, const std::function<void()> &work);
void checkInterrupted();

/// Kills and reaps whatever is left of the children on destruction.
class Children {
public:
  Children();
  Children(const Children &) = delete;
  ~Children();

  /// Forks a child that runs `work` as `runOrExit` does.
  void start(std::string name, const std::function<void()> &work);

  /// For any thread of a child. If `work` throws, the child ends, and `wait`
  /// throws the message.
  void runOrExit(const std::function<void()> &work);

  /// Waits for all children to succeed. Throws as soon as one fails.
  void wait();

  /// Runs a program, whose output goes to standard error, and waits for it.
  /// Throws an Exit if it reports failure.
  void execute(const std::vector<std::string> &command,
               const std::string &temporaryDirectory);

private:
  void reapFinished();

  std::map<pid_t, std::string> running;
  /// That of the program which `execute` runs, with its own children.
  pid_t processGroup = 0;
  Mapping firstError;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_CHILDREN_H
