# A tree that needs only the C and C++ libraries. One library holds the compiler, its tools, lld and
# what they use of MLIR and LLVM. The shared libraries that have no archive are copied beside it.

set(programs commfuse-run)
set(libraries commfuse_runtime commfuse_sim_library)

if(COMMFUSE_BUILD_COMPILER)
  list(APPEND programs commfuse-calibrate commfuse-compile commfuse-opt commfuse-plan commfuse-tune)
  list(APPEND libraries commfuse_compiler)

  # lld and LLVM call the initializers of every back end, and Polly's. These take their place.
  set(stubs "#include \"llvm/Plugins/PassPlugin.h\"
llvm::PassPluginLibraryInfo getPollyPluginInfo() { return {}; }\n")
  set(unused ${LLVM_TARGETS_TO_BUILD})
  list(REMOVE_ITEM unused NVPTX X86)
  foreach(target IN LISTS unused)
    foreach(part AsmParser AsmPrinter Target TargetInfo TargetMC)
      string(APPEND stubs "extern \"C\" void LLVMInitialize${target}${part}() {}\n")
    endforeach()
  endforeach()
  file(CONFIGURE OUTPUT UnusedBackEnds.cpp CONTENT "${stubs}")
  target_sources(commfuse_compiler PRIVATE ${PROJECT_BINARY_DIR}/UnusedBackEnds.cpp)

  # By file, since CMake's targets for these archives lead to the shared libLLVM.
  find_library(LLD_ELF_LIBRARY lldELF HINTS ${LLVM_LIBRARY_DIRS} REQUIRED)
  find_library(LLD_COMMON_LIBRARY lldCommon HINTS ${LLVM_LIBRARY_DIRS} REQUIRED)
  file(GLOB archives ${MLIR_INSTALL_PREFIX}/lib/libMLIR*.a ${LLVM_LIBRARY_DIR}/libLLVM*.a)
  list(JOIN archives , archives)
  target_link_libraries(CommFusePipelines INTERFACE
    $<LINK_GROUP:RESCAN,${LLD_ELF_LIBRARY},${LLD_COMMON_LIBRARY},${archives}>
    ZLIB::ZLIB zstd::libzstd_shared)
  target_link_options(commfuse_compiler PRIVATE LINKER:--gc-sections)

  set_target_properties(commfuse-ld PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS commfuse-ld DESTINATION lib COMPONENT programs)
endif()

set_target_properties(${programs} ${libraries} PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
foreach(library IN LISTS libraries)
  # Unlike RUNPATH, RPATH also finds what the copied libraries need.
  target_link_options(${library} PRIVATE LINKER:--disable-new-dtags)
  list(APPEND files $<TARGET_FILE:${library}>)
endforeach()
install(TARGETS ${programs} ${libraries} COMPONENT programs
  RUNTIME DESTINATION bin LIBRARY DESTINATION lib)

# They keep their names, so that a process has one OpenMP runtime for us and for PyTorch.
install(CODE "set(files ${files})" COMPONENT programs)
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES LIBRARIES ${files} RESOLVED_DEPENDENCIES_VAR needed
    PRE_EXCLUDE_REGEXES "^ld-linux" "^libcommfuse" "^lib(c|dl|gcc_s|m|pthread|rt|stdc..)\\.so")
  foreach(library IN LISTS needed)
    cmake_path(GET library FILENAME name)
    file(COPY_FILE ${library} ${CMAKE_INSTALL_PREFIX}/lib/${name})
  endforeach()]] COMPONENT programs)
install(FILES docs/third-party.md DESTINATION . COMPONENT programs)
