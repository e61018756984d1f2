#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

// Include <nlohmann/json.hpp> only in the .cpp files that look inside a value: it is slow to compile.
namespace bitsmith {

// Keeps key order, and finds a key in linear time.
using Json = nlohmann::ordered_json;
// For objects with very many keys: vocabularies, tensor indexes.
using SortedJson = nlohmann::json;

inline constexpr int kMaxJsonDepth = 128;
inline constexpr int kMaxJsonKeys = 20'000;
inline constexpr int64_t kMaxJsonFileBytes = 256'000'000;

// Strict JSON, as in requests. `name` says in an error where the text came from. A byte-order mark is skipped.
// parse_json refuses an object of over kMaxJsonKeys keys.
Json parse_json(std::string_view text, std::string_view name);
SortedJson parse_sorted_json(std::string_view text, std::string_view name);

// For model files and data records, which Python wrote: these also take NaN, Infinity and -Infinity as numbers.
Json parse_python_json(std::string_view text, std::string_view name);
Json read_json(const std::filesystem::path& path);
SortedJson read_sorted_json(const std::filesystem::path& path);
// An absent file is an empty object.
Json read_object_if_present(const std::filesystem::path& path);

// Null too if `object` is no object.
const Json& member_or_null(const Json& object, const std::string& key);

// Strict JSON: invalid UTF-8 becomes U+FFFD, and NaN and the infinities null. A negative indent gives one line.
std::string dump_json(const Json& value, int indent = -1);
// Indented, with NaN and the infinities as Python spells them, and replaced in one step like write_file.
void write_json(const std::filesystem::path& path, const Json& value);

}  // namespace bitsmith
