#include "grammar/pattern.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "grammar/pattern_syntax.h"

namespace bitsmith {

namespace {

// Nodes that making one pattern deterministic may visit. It takes about a tenth of a second.
constexpr int64_t kMaxSubsetWork = 20'000'000;

// Thompson's construction, and then the subset construction.
class PatternCompiler {
 public:
  explicit PatternCompiler(const PatternNode& pattern) {
    const PatternNode any = {Kind::kCharacter, {}, any_character()};
    add({.kind = Kind::kEnd});
    add({.kind = Kind::kCharacter, .characters = any_character(), .next = {kMatched}});
    add({.next = {kAnyRest, kAccept}});
    start_ = build_repeat({Kind::kRepeat, {any}}, build(pattern, kMatched));
  }

  Automaton compile() {
    try {
      return explore(true);
    } catch (const TooManyStates&) {
      // As for (a|b)*a(a|b){20}. Each mask then has several states to follow.
      work_ = 0;
      return explore(false);
    }
  }

 private:
  using Kind = PatternNode::Kind;
  using Subset = std::vector<int>;  // sorted; of nodes that take a character, and kAccept
  static constexpr int kAccept = 0, kAnyRest = 1, kMatched = 2;

  // The same node in the `count` copies before this one, which lie `stride` apart.
  struct EarlierCopies {
    int stride, count;
  };
  struct Node {
    Kind kind = Kind::kChoice;
    CharacterSet characters = {};
    std::vector<int> next = {};
    std::vector<EarlierCopies> earlier = {};  // for each repeat around it
  };

  int add(Node node) {
    if (nodes_.size() == kMaxPatternNodes) {
      throw Unenforceable(fmt::format("its repeats come to over {} characters and choices", kMaxPatternNodes));
    }
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  // Gives the node that matches `pattern` and goes on to `next`.
  int build(const PatternNode& pattern, int next) {
    if (pattern.kind == Kind::kRepeat) return build_repeat(pattern, next);
    if (pattern.kind == Kind::kSequence) {
      for (size_t i = pattern.parts.size(); i-- > 0;) next = build(pattern.parts[i], next);
      return next;
    }
    if (pattern.kind != Kind::kChoice) return add({pattern.kind, pattern.characters, {next}});
    Node choice;
    for (const PatternNode& part : pattern.parts) choice.next.push_back(build(part, next));
    return add(std::move(choice));
  }

  // From the last copy to the first.
  int build_repeat(const PatternNode& repeat, int exit) {
    int next = exit;
    if (!repeat.most) {
      next = add({});
      const int body = build(repeat.parts[0], next);
      nodes_[next].next = {body, exit};
    }
    const auto least = static_cast<int>(repeat.least);
    for (auto copy = static_cast<int>(repeat.most.value_or(least)) - 1; copy >= 0; --copy) {
      const auto first = static_cast<int>(nodes_.size());
      const int body = build(repeat.parts[0], next);
      next = add({.next = copy < least ? std::vector{body} : std::vector{body, exit}});
      const int earlier = copy - std::max(least - 1, 0);
      for (int node = first; node <= next && earlier > 0; ++node)
        nodes_[node].earlier.push_back({next + 1 - first, earlier});
    }
    return next;
  }

  // An earlier copy, once the least count is reached, can do all that a later one can. Without dropping the later,
  // (\w+\s?){1,200} would have a state for each pair of counts.
  bool is_outdone(int node) {
    for (const auto& [stride, count] : nodes_[node].earlier) {
      for (int copy = 1; copy <= count; ++copy, ++work_) {
        if (seen_[node + copy * stride][0] == round_) return true;
      }
    }
    return false;
  }

  // All that these nodes reach without taking a character.
  Subset closure(const std::vector<int>& from, bool at_start) {
    seen_.resize(nodes_.size());
    ++round_;
    Subset subset;
    std::vector<std::pair<int, bool>> pending;  // and whether the way there has passed a $
    pending.reserve(from.size());
    for (const int node : from) pending.emplace_back(node, false);
    for (; !pending.empty(); ++work_) {
      const auto [number, at_end] = pending.back();
      pending.pop_back();
      if (number == kMatched && !at_end) return {kAccept, kAnyRest};
      if (std::exchange(seen_[number][at_end && number != kAccept ? 1 : 0], round_) == round_) continue;
      const Node& node = nodes_[number];
      if (number == kAccept || (node.kind == Kind::kCharacter && !at_end)) subset.push_back(number);
      if (node.kind == Kind::kCharacter || (node.kind == Kind::kStart && !at_start)) continue;
      for (const int next : node.next) pending.emplace_back(next, at_end || node.kind == Kind::kEnd);
    }
    if (work_ > kMaxSubsetWork) throw TooManyStates();
    std::erase_if(subset, [&](int node) { return is_outdone(node); });
    std::ranges::sort(subset);
    return subset;
  }

  // The characters, grouped by the nodes that they lead to.
  std::map<std::vector<int>, CharacterSet> moves(const Subset& subset) {
    std::map<CharacterSet, std::vector<int>> by_set;
    for (const int number : subset) {
      if (number != kAccept) by_set[nodes_[number].characters].push_back(nodes_[number].next[0]);
    }
    std::map<std::vector<int>, CharacterSet> groups = {{{}, any_character()}};
    for (const auto& [characters, targets] : by_set) {
      const CharacterSet others = complement(characters);
      for (const auto& [before, group] : std::exchange(groups, {})) {
        work_ += std::ssize(before) + std::ssize(group);
        std::vector<int> after = before;
        after.insert(after.end(), targets.begin(), targets.end());
        for (auto [next, part] :
             {std::pair(before, intersection(group, others)), {after, intersection(group, characters)}}) {
          if (!part.empty()) groups[next] = united(std::move(part), groups[next]);
        }
      }
    }
    return groups;
  }

  Automaton explore(bool deterministic) {
    return Automaton::explore(closure({start_}, true), [&](const Subset& subset, const auto& go) {
      if (deterministic) {
        for (const auto& [next, characters] : moves(subset)) go(characters, closure(next, false));
      } else {
        for (const int node : subset) go(nodes_[node].characters, closure(nodes_[node].next, false));
      }
      return !subset.empty() && subset[0] == kAccept;
    });
  }

  std::vector<Node> nodes_;
  int start_ = 0;
  std::vector<std::array<int64_t, 2>> seen_;  // the last round that reached each node, before and after a $
  int64_t round_ = 0, work_ = 0;
};

}  // namespace

Automaton pattern_automaton(std::string_view pattern) {
  const ParsedPattern parsed = parse_pattern(pattern);
  Automaton all = PatternCompiler(parsed.wanted.back()).compile();
  for (size_t i = 0; i + 1 < parsed.wanted.size(); ++i)
    all = intersection(all, PatternCompiler(parsed.wanted[i]).compile());
  for (const PatternNode& part : parsed.unwanted) all = intersection(all, complement(PatternCompiler(part).compile()));
  return all;
}

}  // namespace bitsmith
