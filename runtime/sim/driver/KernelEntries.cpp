//===- KernelEntries.cpp - Modules, functions and launches ----------------===//

#include "sim/driver/Entries.h"
#include "sim/driver/Session.h"
#include "sim/machine/Launch.h"

#include <cstring>

namespace commfuse::runtime::sim {

static cu::Module load(Session &session, std::string_view image) {
  if (image.starts_with("\177ELF"))
    refuse(cu::Result::InvalidImage, "the simulator runs PTX, not a cubin");
  try {
    return session.modules.add(std::make_unique<LoadedModule>(
        image, session.machine.world.memory, session.currentGpu()));
  } catch (const Error &error) {
    refuse(cu::Result::InvalidPtx, error.what());
  }
}

static void unload(Session &session, cu::Module module) {
  session.modules.remove(module);
  for (const auto &[name, function] : session.functionHandles[module])
    session.functions.remove(function);
  session.functionHandles.erase(module);
}

static cu::Function findFunction(Session &session, cu::Module module,
                                 const char *name) {
  auto &functions = session.modules[module]->functions;
  auto found = functions.find(name);
  if (found == functions.end())
    refuse(cu::Result::NotFound, "the module has no kernel '", name, "'");
  cu::Function &handle = session.functionHandles[module][name];
  if (!handle)
    handle = session.functions.add(&found->second);
  return handle;
}

static void setAttribute(LoadedFunction &function,
                         cu::FunctionAttribute attribute, int value) {
  if (attribute != cu::FunctionAttribute::MaxDynamicSharedSizeBytes)
    refuse(cu::Result::InvalidValue, "function attribute ", int(attribute),
           " is not simulated");
  uint64_t limit = kMaxSharedBytesPerBlock - function.kernel->staticSharedBytes;
  if (value < 0 || uint64_t(value) > limit)
    refuse(cu::Result::InvalidValue, "kernel '", function.kernel->name,
           "' can have ", limit, " bytes of dynamic shared memory, not ",
           value);
  function.maxDynamicSharedBytes = value;
}

static int occupancyOf(const LoadedFunction &function, int threads,
                       size_t sharedBytes) {
  if (threads <= 0)
    refuse(cu::Result::InvalidValue, "a block cannot have ", threads,
           " threads");
  if (unsigned(threads) > kMaxThreadsPerBlock ||
      sharedBytes > function.maxDynamicSharedBytes)
    return 0;
  LaunchShape shape{.block = {unsigned(threads), 1, 1},
                    .dynamicSharedBytes = sharedBytes};
  return Resources().capacityFor(Resources::ofBlock(*function.kernel, shape));
}

static void launch(Session &session, const LoadedFunction &function,
                   const LaunchShape &shape, cu::Stream handle,
                   void **arguments) {
  const Kernel &kernel = *function.kernel;
  Stream &stream = session.streamOf(handle);
  std::string subject = concat("cannot launch kernel '", kernel.name,
                               "' on rank ", stream.gpu.ordinal, ": ");
  if (function.gpu != stream.gpu.ordinal)
    refuse(cu::Result::InvalidHandle, subject, "it was loaded on rank ",
           function.gpu);
  if (std::string problem =
          findLaunchProblem(kernel, shape, function.maxDynamicSharedBytes);
      !problem.empty())
    refuse(cu::Result::InvalidValue, subject, problem);
  if (!arguments && !kernel.parameters.empty())
    refuse(cu::Result::InvalidValue, subject, "its parameters are missing");

  std::vector<std::byte> parameters(kernel.parameterBytes);
  for (const Kernel::Parameter &parameter : kernel.parameters)
    std::memcpy(parameters.data() + parameter.offset, *arguments++,
                parameter.bytes);
  session.enqueue(handle,
                  std::make_shared<Launch>(stream, function.kernel, shape,
                                           std::move(parameters)));
}

void addKernelEntries(cu::Driver &driver) {
  driver.moduleLoadData = [](cu::Module *module, const void *image) {
    return callSession([&](Session &session) {
      *module = load(session, image ? static_cast<const char *>(image) : "");
    });
  };
  driver.moduleUnload = [](cu::Module module) {
    return callSession([&](Session &session) { unload(session, module); });
  };
  driver.moduleGetFunction = [](cu::Function *function, cu::Module module,
                                const char *name) {
    return callSession([&](Session &session) {
      *function = findFunction(session, module, name);
    });
  };
  driver.funcGetAttribute = [](int *value, cu::FunctionAttribute attribute,
                               cu::Function function) {
    return callSession([&](Session &session) {
      if (attribute != cu::FunctionAttribute::Registers)
        refuse(cu::Result::InvalidValue, "function attribute ", int(attribute),
               " is not simulated");
      *value = registersPerThread(*session.functions[function]->kernel);
    });
  };
  driver.funcSetAttribute = [](cu::Function function,
                               cu::FunctionAttribute attribute, int value) {
    return callSession([&](Session &session) {
      setAttribute(*session.functions[function], attribute, value);
    });
  };
  driver.occupancyMaxActiveBlocksPerMultiprocessor =
      [](int *blocks, cu::Function function, int threads, size_t sharedBytes) {
        return callSession([&](Session &session) {
          *blocks =
              occupancyOf(*session.functions[function], threads, sharedBytes);
        });
      };
  driver.launchKernel = [](cu::Function function, unsigned gridX,
                           unsigned gridY, unsigned gridZ, unsigned blockX,
                           unsigned blockY, unsigned blockZ,
                           unsigned sharedBytes, cu::Stream stream,
                           void **parameters, void **) {
    LaunchShape shape{
        {gridX, gridY, gridZ}, {blockX, blockY, blockZ}, sharedBytes};
    return callSession([&](Session &session) {
      launch(session, *session.functions[function], shape, stream, parameters);
    });
  };
}

} // namespace commfuse::runtime::sim
