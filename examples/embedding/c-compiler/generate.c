// Compiles a program that it holds as text, and writes it to standard output.

#include <commfuse-c/Compiler.h>
#include <stdio.h>
#include <string.h>

static const char source[] =
    "func.func @most(%x: tensor<64xf32>) -> tensor<64xf32> {\n"
    "  %y = commfuse.all_reduce max %x over [[0, 1]] : tensor<64xf32>\n"
    "  return %y : tensor<64xf32>\n"
    "}\n";

int main(void) {
  CommfuseOption options[] = {{"device", "cpu"}, {"all-reduce", "two-shot"}};
  CommfuseCompilation *compilation = commfuseCompile(
      source, strlen(source), "most.mlir", options, 2, COMMFUSE_PROGRAM);
  fputs(commfuseGetDiagnostics(compilation), stderr);
  size_t bytes;
  const char *program = commfuseGetArtifact(compilation, &bytes);
  int failed = !program || fwrite(program, 1, bytes, stdout) != bytes;
  commfuseDestroyCompilation(compilation);
  return failed;
}
