set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# Arithmetic lives in the kernels and is optimized there; -O1 halves the time to build the rest.
set(CMAKE_CXX_FLAGS_RELEASE "-O1")
set(BITSMITH_HOT_FLAGS $<$<CONFIG:Release>:-O2>)
if(BITSMITH_SANITIZE)
  # Instrumented code takes far longer to optimize than its tests take to run.
  set(CMAKE_CXX_FLAGS_RELEASE "-O0")
  set(BITSMITH_HOT_FLAGS $<$<CONFIG:Release>:-O1>)
endif()

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE_PROGRAM})
endif()

# Fused multiply-adds are written out where wanted, so results do not depend on the optimizer.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno)
if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes the sources that a unity build includes for headers.
  add_compile_options(-Wno-subobject-linkage)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # It reports GCC 12's own stable_sort.
  add_compile_options(-Wno-deprecated-declarations)
endif()
if(BITSMITH_WERROR)
  add_compile_options(-Werror)
endif()
if(BITSMITH_SANITIZE)
  add_compile_options(-fsanitize=${BITSMITH_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_definitions(BITSMITH_SANITIZED)
  add_link_options(-fsanitize=${BITSMITH_SANITIZE})
endif()
