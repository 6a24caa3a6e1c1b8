find_package(GTest REQUIRED)
enable_testing()

add_subdirectory(runtime)
add_subdirectory(sim)
add_subdirectory(soak)
