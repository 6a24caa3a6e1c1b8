// Runs a compiled sum.mlir on CPUs, with the caller's buffers and communicator.

#include <commfuse-rt/Runtime.h>
#include <mpi.h>
#include <stdio.h>

static void check(CommfuseStatus status) {
  if (status != COMMFUSE_OK) {
    fprintf(stderr, "%s\n", commfuseGetLastError());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

int main(int argc, char **argv) {
  int threading, index;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &threading);
  MPI_Comm world = MPI_COMM_WORLD;
  MPI_Comm_rank(world, &index);

  CommfuseProgram *program;
  check(commfuseOpenProgram(argv[1], &program));
  CommfuseRankOptions options = {.structSize = sizeof(options),
                                 .mpiComm = &world};
  CommfuseRank *rank;
  check(commfuseCreateRank(program, &options, &rank));

  _Alignas(16) float x[4] = {1, 2, 3, 10 * index}, y[4];
  int64_t shape[] = {4};
  CommfuseTensor argument = {x, COMMFUSE_F32, 1, shape};
  CommfuseTensor result = {y, COMMFUSE_F32, 1, shape};
  check(commfuseCall(rank, "sum", &argument, 1, &result, 1));
  check(commfuseWait(rank));
  printf("rank %d: %g %g %g %g\n", index, y[0], y[1], y[2], y[3]);

  check(commfuseDestroyRank(rank));
  commfuseCloseProgram(program);
  MPI_Finalize();
}
