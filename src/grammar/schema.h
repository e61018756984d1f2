#pragma once

#include <cstdint>
#include <string>

#include "base/json.h"
#include "grammar/pattern.h"

// XGrammar passes over keywords that it cannot enforce, most of them in silence. So it is only given schemas that have
// been narrowed: written in the keywords that it does enforce, and allowing nothing that the original forbids.
namespace bitsmith {

inline constexpr int kMaxSchemaDepth = 64, kMaxSchemaProperties = 256;
// XGrammar joins the common starts of texts one byte at a pass, and follows every option of a choice at each token.
inline constexpr int kMaxSchemaTextBytes = 256, kMaxSchemaOptions = 128;

// What is left for the schemas of one request. It bounds the time to compile them.
struct SchemaAllowance {
  static constexpr int64_t kParts = 5000, kBytes = 80'000;
  int64_t parts = kParts;      // subschemas, listed values, and the like
  int64_t bytes = kBytes;      // of names and values; descriptions are free
  int64_t copies = 1'000'000;  // of values, which $ref and allOf can multiply
};

struct SchemaOptions {
  std::string name;            // for errors
  bool exact = true;           // else a part that cannot be enforced keeps only its type
  bool raw_arguments = false;  // the strings among the top object's properties have Spelling::kRaw
  Spelling spelling = Spelling::kJson;
};

// Each part of the result is {}, a $ref into $defs, an anyOf, an enum, or one type with its keywords. The top is never
// a $ref, and with `raw_arguments` neither are its properties.
Json narrow_schema(const Json& schema, const SchemaOptions& options, SchemaAllowance& allowance);

}  // namespace bitsmith
