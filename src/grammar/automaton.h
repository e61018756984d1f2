#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "grammar/time_limit.h"

namespace bitsmith {

// Says what no grammar can hold a model to.
struct Unenforceable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct TooManyStates : Unenforceable {
  TooManyStates();
};

inline constexpr char32_t kLastCharacter = 0x10FFFF;
inline constexpr int kMaxStates = 8192, kMaxEdges = 100'000;

// Inclusive ranges. The functions take them in any order, and give them sorted and apart.
using CharacterSet = std::vector<std::pair<char32_t, char32_t>>;

inline CharacterSet any_character() { return {{0, kLastCharacter}}; }
inline CharacterSet only_character(char32_t character) { return {{character, character}}; }
CharacterSet complement(CharacterSet set);
CharacterSet united(CharacterSet a, const CharacterSet& b);
// These two must be sorted and apart.
CharacterSet intersection(const CharacterSet& a, const CharacterSet& b);

// A finite automaton over Unicode's characters: the strings that a schema allows, or the spellings of its numbers.
// State 0 is the start, and every state can reach one that accepts. With no states it accepts nothing.
struct Automaton {
  struct Edge {
    CharacterSet characters;
    int target;
  };
  struct State {
    bool accepts = false;
    std::vector<Edge> edges;
  };
  std::vector<State> states;

  // Drops the states from which nothing is accepted.
  void trim();

  // Builds all that `start` reaches. visit(key, go) calls go(characters, next key) for each edge of a state, and says
  // whether the state accepts.
  template <class Key, class Visit>
  static Automaton explore(Key start, const Visit& visit) {
    Automaton automaton;
    std::map<Key, int> numbers;
    std::vector<const Key*> keys = {&numbers.emplace(std::move(start), 0).first->first};
    for (size_t done = 0, edges = 0; done < keys.size(); ++done) {
      std::map<int, CharacterSet> by_target;
      State& state = automaton.states.emplace_back();
      state.accepts = visit(*keys[done], [&](const CharacterSet& characters, Key next) {
        TimeLimit::check();
        if (characters.empty()) return;
        const auto [entry, is_new] = numbers.emplace(std::move(next), static_cast<int>(keys.size()));
        if (is_new) keys.push_back(&entry->first);
        CharacterSet& all = by_target[entry->second];
        all.insert(all.end(), characters.begin(), characters.end());
      });
      for (auto& [target, characters] : by_target) state.edges.push_back({united(std::move(characters), {}), target});
      edges += state.edges.size();
      if (keys.size() > kMaxStates || edges > kMaxEdges) throw TooManyStates();
    }
    automaton.trim();
    return automaton;
  }
};

// These throw TooManyStates.
Automaton intersection(const Automaton& a, const Automaton& b);
Automaton complement(const Automaton& automaton);
Automaton texts_of_length(int64_t least, std::optional<int64_t> most);
Automaton texts_other_than(const std::vector<std::string>& texts);
Automaton texts_without(const std::vector<std::string>& parts);

}  // namespace bitsmith
