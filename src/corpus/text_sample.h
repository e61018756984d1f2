#pragma once

#include <cstdint>
#include <vector>

#include "corpus/text_reader.h"

namespace bitsmith {

// Pieces of at most `piece_tokens` from all over a file, until there are `tokens` or the file is used up. Any first few
// are spread over it too. Each starts with the begin token, if there is one. The file is read once, and the result
// depends only on its texts and chats, not on how they are stored.
std::vector<Sequence> sample_file(TextReader& reader, const fs::path& path, int64_t tokens, int64_t piece_tokens);

// The most memory that sample_file needs, whatever the size of the file.
int64_t sampling_memory_bytes(int64_t tokens);

// Adds pieces of up to `length` tokens. Each starts with `begin`, if there is one.
void cut_pieces(std::span<const Token> tokens, size_t length, std::optional<Token> begin,
                std::vector<Sequence>& pieces);

// The numbers below `count`, in an order whose first few are always spread evenly.
std::vector<size_t> spread_order(size_t count);

}  // namespace bitsmith
