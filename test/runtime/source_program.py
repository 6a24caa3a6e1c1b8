"""Builds as MLIR what runtime_support.Program builds by hand, for ops of several steps."""

import json
import re

from e2e_support import output_of
from runtime_support import COMPILE, Program, compile_c


class SourceProgram(Program):
    """The compiler keeps each op as it is written."""

    def type_of(self, operand):
        role, index = operand
        entry = (self.arguments if role == "argument" else self.results)[index]
        shape = [
            "?" if dim == entry.get("batch_dim") else n for dim, n in enumerate(entry["shape"])
        ]
        return f"tensor<{''.join(f'{size}x' for size in shape)}{entry['type']}>"

    def add(self, kind, operands, groups=(), **keys):
        inputs, results = ([o for o in operands if o[0] == role] for role in ("argument", "result"))
        if kind == "wait":
            return self.calls.append(self.ops[keys["op"]])
        names, outputs = ([f"%{role}{i}" for role, i in each] for each in (inputs, results))
        before, after = (", ".join(map(self.type_of, each)) for each in (inputs, results))
        over = f"over {groups}"
        if "gemms" in keys:
            # The biases' types come after all weights'.
            by_rank = sorted(inputs, key=lambda o: -len(self.arguments[o[1]]["shape"]))
            before = ", ".join(map(self.type_of, by_rank))
            over += f" using {keys['schedules']}" if keys.get("schedules") else ""
            rest = iter(names[1:])
            weights = ", ".join(
                next(rest)
                + " transposed" * g["transposed"]
                + (f" bias {next(rest)}" if g["bias"] else "")
                for g in keys["gemms"]
            )
            text = {
                "gemm": f"gemm {names[0]}, {weights}",
                "all_gather_gemm": f"{kind} {names[0]} [{weights}] {over}",
                "gemm_reduce_scatter": f"{kind} {keys.get('reduction')} {names[0]}, "
                f"{weights} {over}",
            }[kind] + f" : ({before}) -> ({after})"
        elif kind == "all_reduce":
            op = kind if len(names) == 1 else "all_reduce_many"
            using = f"using <{keys['algorithm']}>" if "algorithm" in keys else ""
            text = f"{op} {keys['reduction']} {', '.join(names)} {over} {using} : {before}"
        else:
            split, concat = keys.get("axes", (0, 0))
            text = {
                "all_gather": f"{names[0]} dim {concat}",
                "reduce_scatter": f"{keys['reduction']} {names[0]} dim {split}",
                "all_to_all": f"{names[0]} split {split} concat {concat}",
            }[kind]
            text = f"{kind} {text} {over} {'peer' * ('axes' in keys)} : {before} -> {after}"
        outputs, token = ", ".join(outputs), f"%token{len(self.ops)}"
        text = f"{outputs} = commfuse.{text}"
        self.ops.append(f"{outputs} = commfuse.wait {token} : {after}")
        if keys.get("async"):
            text = f"{token} = commfuse.start {{\n{text}\ncommfuse.yield {outputs} : {after}\n}}"
        return self.calls.append(text)

    def build(self, path):
        signature = ", ".join(
            f"%argument{i}: {self.type_of(('argument', i))}"
            + f" {{commfuse.max_size = {entry['shape'][0]}}}" * ("batch_dim" in entry)
            for i, entry in enumerate(self.arguments)
        )
        names = ", ".join(f"%result{i}" for i in range(len(self.results)))
        types = ", ".join(self.type_of(("result", i)) for i in range(len(self.results)))
        lines = [f"func.func @main({signature}) -> ({types}) {{", *self.calls]
        text = "\n".join([*lines, f"return {names} : {types}", "}"])
        flags = ["-", "--device", self.device, "--group", "none"]
        output_of(COMPILE.name, *flags, "-o", path, input=text)
        if self.prologue:
            self.wrap(
                path, output_of(COMPILE.name, *flags, "--emit=manifest", "-o", "-", input=text)
            )
        return path

    def wrap(self, path, manifest):
        """Makes a program that forwards to the real one, and runs the prologue on entry."""
        real = path.rename(path.with_name("real.so"))
        code = f"""#include <dlfcn.h>
            #include <stdint.h>
            #include <stdio.h>
            #include <unistd.h>
            const char commfuse_manifest[] = {json.dumps(manifest)}, commfuse_source[] = "";
            {self.preamble}"""
        for name in re.findall(r'"symbol": "(\w+)"', manifest):
            code += f"""
            int {name}(void *run, void *context, void **buffers, int64_t rank, int64_t batch) {{
              {self.prologue if "entry" in name else ""}
              typeof({name}) *forward = dlsym(dlopen("{real}", RTLD_NOW), __func__);
              return forward(run, context, buffers, rank, batch);
            }}"""
        compile_c(code, path, "-shared", "-fPIC")
