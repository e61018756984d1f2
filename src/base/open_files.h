#pragma once

#include <string_view>

// The process's limit on open files. It starts at 256 on macOS, and a process may raise it up to the hard limit.
namespace bitsmith {

// Raises the limit as far as bitsmith could need and the system allows. It never lowers it.
void raise_open_file_limit();
// Fails unless `count` files can be open beside the usual few. `cause` is what asks for them, such as "--probes 900".
void require_open_files(int count, std::string_view cause);

}  // namespace bitsmith
