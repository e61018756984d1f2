#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "grammar/automaton.h"

namespace bitsmith {

// Writes a grammar in XGrammar's EBNF. Each function gives an expression that a rule's body can hold.
class Ebnf {
 public:
  static std::string literal(std::string_view text);

  // Equal bodies make one rule. `attribute` is as in "[max_chars=5]".
  std::string rule(const std::string& body, const std::string& attribute = "");
  std::string choice(const std::vector<std::string>& options);
  // For a rule that refers to itself.
  void define(const std::string& name, const std::string& body);

  // The automaton's texts as they are, or as JSON's strings with their quotes.
  std::string plain_texts(const Automaton& automaton);
  std::string json_strings(const Automaton& automaton);
  // JSON's strings of `count` characters, as in "{1,5}". An escape is one.
  std::string counted_json_strings(std::string_view count);
  std::string any_text_without(const std::vector<std::string>& parts);

  std::string finish(const std::string& root) &&;

 private:
  std::string states(const Automaton& automaton, bool as_json);
  std::string escapes(const CharacterSet& characters);

  std::string text_;
  std::map<std::string, std::string> names_;  // by body
  std::map<CharacterSet, std::string> escapes_;
  int automata_ = 0;
};

}  // namespace bitsmith
