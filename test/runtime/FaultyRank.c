//===- FaultyRank.c - One MPI process, of which rank 2 misbehaves ---------===//
//
// Usage: FaultyRank FAULT PROGRAM OTHER_PROGRAM. The programs' functions
// "first" and "second" take and return rows of eight f32. Each rank leaves its
// error, or its first result, in a file named after it.
//
//===----------------------------------------------------------------------===//

#include <commfuse-rt/Runtime.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { Ranks = 4, Culprit = 2, Columns = 8, TimeoutMs = 1500 };

static int own;
static const char *fault;

static int commits(const char *name) {
  return own == Culprit && strcmp(fault, name) == 0;
}

static const char *nameFile(int rank) {
  static char name[16];
  snprintf(name, sizeof(name), "rank%d", rank);
  return name;
}

static void awaitTheOthers(void) {
  for (int rank = 0; rank < Ranks; ++rank)
    while (rank != own && rank != Culprit && access(nameFile(rank), F_OK) != 0)
      usleep(10000);
}

static CommfuseStatus call(CommfuseRank *rank, float *result) {
  _Alignas(16) float input[3 * Columns] = {own + 1};
  int64_t shape[] = {commits("batch") ? 3 : 2, Columns + commits("shape")};
  CommfuseTensor x = {input, COMMFUSE_F32, 2, shape},
                 y = {result, COMMFUSE_F32, 2, shape};
  if (commits("killed"))
    raise(SIGKILL);
  if (commits("stalls"))
    awaitTheOthers();
  if (!commits("skips") && commfuseCall(rank, "first", &x, 1, &y, 1))
    return COMMFUSE_ERROR;
  return commfuseCall(rank, "second", &x, 1, &y, 1);
}

int main(int argc, char **argv) {
  int level;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &level);
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Comm_rank(world, &own);
  fault = argv[1];

  CommfuseRankOptions options = {
      .structSize = sizeof(options), .timeoutMs = TimeoutMs, .mpiComm = &world};
  CommfuseProgram *program;
  CommfuseRank *rank = NULL;
  _Alignas(16) float result[3 * Columns];
  int failed = commfuseOpenProgram(argv[2 + commits("program")], &program) ||
               commfuseCreateRank(program, &options, &rank) ||
               MPI_Barrier(world) || call(rank, result);

  FILE *file = fopen(nameFile(own), "w");
  if (failed)
    fputs(commfuseGetLastError(), file);
  else
    fprintf(file, "%g", result[0]);
  fclose(file);
  // A rank that ended now would be a second fault.
  awaitTheOthers();
  commfuseDestroyRank(rank);
  if (!failed)
    MPI_Finalize();
  return 0;
}
