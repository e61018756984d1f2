# Run as a script: writes OUTPUT, which defines code_hash() as a hash of the files under SOURCES and the compiler flags.
file(GLOB_RECURSE files RELATIVE ${SOURCES} ${SOURCES}/*.cpp ${SOURCES}/*.h)
file(SHA256 ${CMAKE_CURRENT_LIST_DIR}/Compiler.cmake listing)
foreach(name IN LISTS files)
  file(SHA256 ${SOURCES}/${name} hash)
  string(APPEND listing "\n${name} ${hash}")
endforeach()
string(SHA256 hash "${listing}")
file(WRITE ${OUTPUT} "#include \"base/code_hash.h\"\n\nstd::string_view bitsmith::code_hash() { return \"${hash}\"; }\n")
