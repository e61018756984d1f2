#include "grammar/automaton.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/utf8.h"

namespace bitsmith {

namespace {

std::set<std::u32string> decoded(const std::vector<std::string>& texts) {
  std::set<std::u32string> all;
  for (const std::string& text : texts) {
    std::u32string characters;
    for (size_t at = 0; at < text.size();) characters += next_character(text, at);
    all.insert(std::move(characters));
  }
  return all;
}

// The characters that follow `start` in any of the texts.
CharacterSet continuations(const std::set<std::u32string>& texts, const std::u32string& start) {
  CharacterSet next;
  for (auto text = texts.upper_bound(start); text != texts.end() && text->starts_with(start); ++text) {
    next.emplace_back((*text)[start.size()], (*text)[start.size()]);
  }
  next.erase(std::unique(next.begin(), next.end()), next.end());
  return next;
}

}  // namespace

TooManyStates::TooManyStates() : Unenforceable(fmt::format("it needs an automaton of over {} states", kMaxStates)) {}

CharacterSet complement(CharacterSet set) {
  std::ranges::sort(set);
  CharacterSet rest;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) rest.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) rest.emplace_back(next, kLastCharacter);
  return rest;
}

CharacterSet united(CharacterSet a, const CharacterSet& b) {
  a.insert(a.end(), b.begin(), b.end());
  return complement(complement(std::move(a)));
}

CharacterSet intersection(const CharacterSet& a, const CharacterSet& b) {
  CharacterSet common;
  for (auto x = a.begin(), y = b.begin(); x != a.end() && y != b.end(); ++(x->second < y->second ? x : y)) {
    const char32_t first = std::max(x->first, y->first), last = std::min(x->second, y->second);
    if (first <= last) common.emplace_back(first, last);
  }
  return common;
}

void Automaton::trim() {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> pending;
  for (int state = 0; state < std::ssize(states); ++state) {
    for (const Edge& edge : states[state].edges) sources[edge.target].push_back(state);
    if (states[state].accepts) pending.push_back(state);
  }
  std::vector<bool> live(states.size());
  while (!pending.empty()) {
    const int state = pending.back();
    pending.pop_back();
    if (!live[state]) pending.insert(pending.end(), sources[state].begin(), sources[state].end());
    live[state] = true;
  }
  std::vector<int> numbers(states.size());
  std::vector<State> kept;
  for (size_t state = 0; state < states.size(); ++state) {
    numbers[state] = static_cast<int>(kept.size());
    if (live[state]) kept.push_back(std::move(states[state]));
  }
  for (State& state : kept) {
    std::erase_if(state.edges, [&](const Edge& edge) { return !live[edge.target]; });
    for (Edge& edge : state.edges) edge.target = numbers[edge.target];
  }
  states = std::move(kept);
}

Automaton intersection(const Automaton& a, const Automaton& b) {
  if (a.states.empty() || b.states.empty()) return {};
  return Automaton::explore(std::pair(0, 0), [&](const std::pair<int, int>& both, const auto& go) {
    const Automaton::State &first = a.states[both.first], &second = b.states[both.second];
    for (const Automaton::Edge& x : first.edges) {
      for (const Automaton::Edge& y : second.edges) go(intersection(x.characters, y.characters), {x.target, y.target});
    }
    return first.accepts && second.accepts;
  });
}

Automaton complement(const Automaton& automaton) {
  constexpr int kLost = -1;
  return Automaton::explore(automaton.states.empty() ? kLost : 0, [&](int state, const auto& go) {
    CharacterSet taken;
    for (size_t i = 0; state != kLost && i < automaton.states[state].edges.size(); ++i) {
      const auto& [characters, target] = automaton.states[state].edges[i];
      // Only an automaton that was too large to be made deterministic has such edges.
      if (!intersection(taken, characters).empty()) throw TooManyStates();
      taken = united(std::move(taken), characters);
      go(characters, target);
    }
    go(complement(taken), kLost);
    return state == kLost || !automaton.states[state].accepts;
  });
}

Automaton texts_of_length(int64_t least, std::optional<int64_t> most) {
  return Automaton::explore(int64_t{0}, [&](int64_t length, const auto& go) {
    if (length != most) go(any_character(), most ? length + 1 : std::min(length + 1, least));
    return length >= least;
  });
}

Automaton texts_other_than(const std::vector<std::string>& texts) {
  const std::set<std::u32string> all = decoded(texts);
  return complement(Automaton::explore(std::u32string(), [&](const std::u32string& start, const auto& go) {
    for (const auto& range : continuations(all, start)) go({range}, start + range.first);
    return all.contains(start);
  }));
}

// A state is the longest end of the text so far that may start one of the parts.
Automaton texts_without(const std::vector<std::string>& parts) {
  const std::set<std::u32string> all = decoded(parts);
  return Automaton::explore(std::u32string(), [&](const std::u32string& end, const auto& go) {
    std::map<char32_t, std::u32string> longest;
    CharacterSet special;
    std::set<char32_t> completing;
    for (size_t start = 0; start <= end.size(); ++start) {
      for (const auto& range : continuations(all, end.substr(start))) {
        const std::u32string next = end.substr(start) + range.first;
        if (all.contains(next)) completing.insert(range.first);
        longest.emplace(range.first, next);
        special.push_back(range);
      }
    }
    for (const auto& [character, next] : longest) {
      if (!completing.contains(character)) go(only_character(character), next);
    }
    go(complement(special), {});
    return true;
  });
}

}  // namespace bitsmith
