#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/json.h"
#include "grammar/automaton.h"

// A schema is first narrowed: written in the few keywords that grammar/value_grammar.h has rules for, and allowing
// nothing that the original forbids.
namespace bitsmith {

inline constexpr int kMaxSchemaDepth = 64, kMaxSchemaProperties = 256;
// XGrammar joins the common starts of texts one byte at a pass, and follows every option of a choice at each token.
inline constexpr int kMaxSchemaTextBytes = 256, kMaxSchemaOptions = 128;
// A larger maxLength or maxItems counts as this.
inline constexpr int kMaxSchemaCount = 100'000;

// What the schemas of one request share.
struct SchemaSet {
  // What is left of these bounds the time to compile them.
  static constexpr int64_t kParts = 5000, kBytes = 80'000, kRuleBytes = 3'000'000;
  int64_t parts = kParts;           // subschemas, listed values, and the like
  int64_t bytes = kBytes;           // of names and values; descriptions are free
  int64_t copies = 1'000'000;       // of values, which $ref and allOf can multiply
  int64_t rule_bytes = kRuleBytes;  // of EBNF

  // A schema may allow what its writer hardly meant: a string where it has `properties` but no `type`, or more items
  // after a tuple. These say whether such values are left out, and whether any schema has had some.
  bool only_meant_values = false, has_unmeant_values = false;

  std::vector<Automaton> automata;
  std::map<std::string, size_t> automaton_numbers;  // by what each was made from
};

struct SchemaOptions {
  std::string name;           // for errors
  bool exact = true;          // else a part that cannot be enforced keeps only its type
  bool of_arguments = false;  // they never have unmeant values
  // Some syntaxes of calls write a string as it is, without escapes, so it cannot hold what would end it.
  std::vector<std::string> raw_ends = {};
  bool raw_arguments = false;  // the strings among the top object's properties are written so
  std::string quote = {};      // all strings are, between two of these; and keys have no quotes
};

// Each part is {}, a $ref with a name among the definitions, an anyOf, an enum, or one type with its keywords. The
// keyword "automaton" is a place in SchemaSet::automata, for a string, a number or an object's unlisted keys.
struct NarrowSchema {
  Json top;  // never a $ref, and with `raw_arguments` neither are its properties
  Json definitions;
};

NarrowSchema narrow_schema(const Json& schema, const SchemaOptions& options, SchemaSet& set);

}  // namespace bitsmith
