execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python package needs nanobind:\n  ${Python_EXECUTABLE} -m pip install nanobind\n")
endif()

# nanobind's own sources are compiled in this folder, and are not written to our warnings.
add_compile_options(-Wno-shadow -Wno-error)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS core.cpp generation.cpp text.cpp)
target_link_libraries(_core PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,bitsmith_cli>")
install(TARGETS _core LIBRARY DESTINATION bitsmith COMPONENT python EXCLUDE_FROM_ALL)

# This makes the build folder's python/ importable, so the tests need no second build.
set(package ${CMAKE_CURRENT_BINARY_DIR}/bitsmith)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/models)
if(TARGET bitsmith_mlx)
  set(plugin_package ${CMAKE_CURRENT_BINARY_DIR}/bitsmith_mlx)
  file(MAKE_DIRECTORY ${plugin_package})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/plugin/bitsmith_mlx/__init__.py ${plugin_package}/__init__.py SYMBOLIC)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/libbitsmith_mlx.so ${plugin_package}/libbitsmith_mlx.so SYMBOLIC)
endif()
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/bitsmith bitsmith/*.py)
foreach(name IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/bitsmith/${name} ${package}/${name} SYMBOLIC)
endforeach()
