find_package(GTest REQUIRED)

# Test code is only glue, and compiles three times as fast unoptimized.
add_compile_options(-O0)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/bench)
target_link_libraries(test_support PUBLIC bitsmith_base GTest::gmock)
set_source_files_properties(support/files.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            COMPILE_DEFINITIONS BITSMITH_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

# One program for each module, from the folder of the same name.
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
# The first one precompiles headers for all, so it must need little else.
list(REMOVE_ITEM modules base)
foreach(module base ${modules})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${module}/*.cpp)
  if(sources AND TARGET bitsmith_${module})
    add_executable(test_${module} ${sources})
    target_link_libraries(test_${module} PRIVATE test_support bitsmith_${module} GTest::gmock_main)
    bitsmith_share_headers(tests test_${module} <gmock/gmock.h>)
    # Tests of code that runs a model make one with `synth`.
    if(module MATCHES "^(model|engine|corpus|eval|calibrate|checkpoint|plan|server)$")
      target_link_libraries(test_${module} PRIVATE bitsmith_synth)
    endif()
    add_test(NAME ${module} COMMAND test_${module} --gtest_brief=1)
  endif()
endforeach()
if(TARGET bitsmith_mlx)
  set_tests_properties(backend PROPERTIES ENVIRONMENT BITSMITH_PLUGIN=$<TARGET_FILE:bitsmith_mlx>)
endif()
