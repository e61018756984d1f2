#include "text/jinja/renderer.h"

#include <array>
#include <ctime>
#include <deque>
#include <span>

#include "base/error.h"
#include "base/utf8.h"
#include "text/jinja/budget.h"
#include "text/jinja/filters.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace bitsmith::jinja {

namespace {

Value format_time(const std::string& format, const std::optional<std::time_t>& fixed) {
  const std::time_t now = fixed.value_or(std::time(nullptr));
  std::tm local{};
  fixed ? gmtime_r(&now, &local) : localtime_r(&now, &local);
  std::array<char, 256> text{};
  spend(16 * kStepCost + format.size());
  const size_t length = std::strftime(text.data(), text.size(), format.c_str(), &local);
  return Value::string(repair_utf8({text.data(), length}));
}

Members members_from(const Arguments& arguments) {
  Members members = arguments.positional.empty() ? Members{} : arguments.positional[0].as_members();
  spend(kStepCost * (2 + members.size()));
  for (const auto& [key, value] : arguments.named) set_member(members, key, value);
  return members;
}

// As an attribute, a mapping's method comes before a member of the same name.
bool hides_member(const Value& owner, const Value& name) {
  if (!owner.is(Type::kDict) || !name.is(Type::kString)) return false;
  const std::string& text = name.as_string();
  return text == "items" || text == "keys" || text == "values" || text == "get";
}

class Renderer {
 public:
  Renderer(Members variables, std::optional<std::time_t> now) : now_(now) {
    scopes_.push_back({-1});
    for (const char* name : {"range", "dict", "namespace", "raise_exception", "strftime_now"}) {
      define(name, Value::function(name));
    }
    scopes_.push_back({0, std::move(variables)});
  }

  std::string run(const Node& root) {
    try {
      execute(root);
    } catch (const Error& error) {
      fail(error.kind(), "line {}: {}", line_, error.what());
    }
    return std::move(output_);
  }

 private:
  using enum Node::Kind;
  enum class Flow { kOn, kLeaveLoop, kNextItem };

  struct Scope {
    int64_t parent;
    Members variables;
  };

  // An error ends the whole rendering, so nothing below restores state while one passes.
  void enter(const Node& node) {
    line_ = node.line;
    spend(kStepCost + node.name.size());
    if (++depth_ > kMaxRenderDepth)
      fail(ErrorKind::kInput, "calls are nested more than {} levels deep", kMaxRenderDepth);
  }

  Flow execute(const Node& node) {
    enter(node);
    const Flow flow = execute_entered(node);
    --depth_;
    return flow;
  }

  Value evaluate(const Node& node) {
    enter(node);
    Value value = evaluate_entered(node);
    --depth_;
    return value;
  }

  int64_t current_scope() const { return std::ssize(scopes_) - 1; }
  void define(std::string_view name, Value value) {
    set_member(scopes_.back().variables, Value::string(name), std::move(value));
  }

  Value look_up(std::string_view name) const {
    for (int64_t scope = current_scope(); scope >= 0; scope = scopes_[scope].parent) {
      if (const Value* found = find_member(scopes_[scope].variables, name)) return *found;
    }
    return Value::undefined(name);
  }

  void assign(const Node& target, const Value& value) {
    if (target.kind == kVariable) return define(target.name, value);
    if (target.kind == kItem) {
      const Value owner = look_up(target.children[0].name);
      return set_member(owner.as_namespace(), target.children[1].constant, value);
    }
    const Value parts = iterate(value);
    if (parts.as_items().size() != target.children.size()) {
      fail(ErrorKind::kInput, "{} values were unpacked into {} names", length_of(parts), target.children.size());
    }
    for (size_t i = 0; i < target.children.size(); ++i) assign(target.children[i], parts.as_items()[i]);
  }

  Flow execute_entered(const Node& node) {
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case kBlock:
        for (const Node& child : children) {
          if (const Flow flow = execute(child); flow != Flow::kOn) return flow;
        }
        break;
      case kIf:
        for (size_t i = 0; i < children.size(); i += 2) {
          if (i + 1 == children.size()) return execute(children[i]);
          if (is_true(evaluate(children[i]))) return execute(children[i + 1]);
        }
        break;
      case kPrint: output_ += to_text(evaluate(children[0])); break;
      case kSet: assign(children[0], evaluate(children[1])); break;
      case kMacro: define(node.name, Value::macro(node, current_scope())); break;
      case kFor: return run_loop(node);
      case kWith: return run_with(node);
      default: return node.kind == kBreak ? Flow::kLeaveLoop : Flow::kNextItem;
    }
    return Flow::kOn;
  }

  Value loop_items(const Node& loop) {
    Value all = iterate(evaluate(loop.children[1]));
    const Node& filter = loop.children[2];
    if (filter.kind == kConstant && is_true(filter.constant)) return all;
    Items kept;
    scopes_.push_back({current_scope()});
    for (const Value& item : all.as_items()) {
      assign(loop.children[0], item);
      if (is_true(evaluate(filter))) kept.push_back(item);
    }
    scopes_.pop_back();
    return Value::list(std::move(kept));
  }

  Flow run_loop(const Node& loop) {
    const Value items = loop_items(loop);
    Flow flow = Flow::kOn;
    for (int64_t index = 0; index < length_of(items) && flow != Flow::kLeaveLoop; ++index) {
      scopes_.push_back({current_scope()});
      define("loop", Value::loop(items, index));
      assign(loop.children[0], items.as_items()[index]);
      flow = execute(loop.children[3]);
      scopes_.pop_back();
    }
    return length_of(items) > 0 ? Flow::kOn : execute_in_new_scope(loop.children[4]);
  }

  Flow run_with(const Node& node) {
    Members names;
    for (const Node& assignment : std::span(node.children).first(node.children.size() - 1)) {
      set_member(names, Value::string(assignment.children[0].name), evaluate(assignment.children[1]));
    }
    scopes_.push_back({current_scope(), std::move(names)});
    const Flow flow = execute(node.children.back());
    scopes_.pop_back();
    return flow;
  }

  Flow execute_in_new_scope(const Node& block) {
    scopes_.push_back({current_scope()});
    const Flow flow = execute(block);
    scopes_.pop_back();
    return flow;
  }

  Value evaluate_entered(const Node& node) {
    const std::vector<Node>& children = node.children;
    if (node.kind == kConstant) return node.constant;
    if (node.kind == kVariable) return look_up(node.name);
    if (node.kind == kCapture) return capture(children[0]);
    if (node.kind == kCall) return call(node);
    if (node.kind == kChoice) return evaluate(children[is_true(evaluate(children[1])) ? 0 : 2]);
    if (node.kind == kList || node.kind == kTuple || node.kind == kDict) return collection(node);

    const Value first = evaluate(children[0]);
    switch (node.kind) {
      case kNot: return Value::boolean(!is_true(first));
      case kAnd: return is_true(first) ? evaluate(children[1]) : first;
      case kOr: return is_true(first) ? first : evaluate(children[1]);
      case kCompare: return Value::boolean(compare_chain(node, first));
      default: return apply(node, first, arguments_from(node, 1));
    }
  }

  static Value apply(const Node& node, const Value& first, const Arguments& rest) {
    switch (node.kind) {
      case kItem:
        if (node.name == "." && hides_member(first, rest.positional[0])) return Value::function("a method");
        return get_item(first, rest.positional[0]);
      case kSlice: return get_slice(first, rest.positional[0], rest.positional[1], rest.positional[2]);
      case kFilter: return apply_filter(node.name, first, rest);
      case kTest: return Value::boolean(apply_test(node.name, first, rest));
      default: return apply_operator(node.name, first, rest.positional[0]);
    }
  }

  Arguments arguments_from(const Node& node, size_t first) {
    Arguments arguments;
    for (size_t i = first; i < node.children.size(); ++i) {
      const Node& child = node.children[i];
      if (child.kind == kNamed) {
        arguments.named.emplace_back(Value::string(child.name), evaluate(child.children[0]));
      } else if (child.kind == kSpread) {
        const Value mapping = evaluate(child.children[0]);
        for (const auto& [key, value] : mapping.as_members()) set_member(arguments.named, key, value);
      } else if (child.kind == kUnpack) {
        const Value items = iterate(evaluate(child.children[0]));
        spend(kStepCost * length_of(items));
        arguments.positional.insert(arguments.positional.end(), items.as_items().begin(), items.as_items().end());
      } else {
        arguments.positional.push_back(evaluate(child));
      }
    }
    return arguments;
  }

  Value collection(const Node& node) {
    Items items = arguments_from(node, 0).positional;
    if (node.kind != kDict) return Value::list(std::move(items), node.kind == kList ? Type::kList : Type::kTuple);
    Members members;
    for (size_t i = 0; i < items.size(); i += 2) set_member(members, items[i], items[i + 1]);
    return Value::dict(std::move(members));
  }

  bool compare_chain(const Node& node, Value left) {
    for (size_t i = 1; i < node.children.size(); ++i) {
      Value right = evaluate(node.children[i].children[0]);
      if (!compare(node.children[i].name, left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value capture(const Node& block) {
    std::string outer = std::exchange(output_, {});
    execute_in_new_scope(block);
    return Value::string(std::exchange(output_, std::move(outer)));
  }

  Value call(const Node& node) {
    const Node& callee = node.children[0];
    if (callee.kind != kItem || !callee.children[1].constant.is(Type::kString)) {
      const Value function = evaluate(callee);
      return call_value(function, arguments_from(node, 1));
    }
    const Value self = evaluate(callee.children[0]);
    const Value& name = callee.children[1].constant;
    if (self.is(Type::kNamespace)) return call_value(get_item(self, name), arguments_from(node, 1));
    return call_method(self, name.as_string(), arguments_from(node, 1));
  }

  Value call_value(const Value& function, const Arguments& arguments) {
    if (!function.is(Type::kFunction)) return call_macro(function, arguments);
    const std::string_view name = function.label();
    if (name == "dict") return Value::dict(members_from(arguments));
    if (name == "namespace") return Value::name_space(namespaces_.emplace_back(members_from(arguments)));
    if (name == "raise_exception") throw Refusal(to_text(arguments.get(0, "message")));
    if (name == "strftime_now") return format_time(arguments.get(0, "format").as_string(), now_);
    if (name != "range") function.refuse("called apart from its object");
    const int64_t first = arguments.get(0, "").as_integer();
    if (arguments.positional.size() == 1) return make_range(0, first, 1);
    return make_range(first, arguments.get(1, "").as_integer(), arguments.get(2, "", Value::integer(1)).as_integer());
  }

  Value call_macro(const Value& macro, const Arguments& arguments) {
    const Node& definition = macro.as_macro();
    const size_t parameters = definition.children.size() - 1;
    if (arguments.positional.size() + arguments.named.size() > parameters) {
      fail(ErrorKind::kInput, "the macro '{}' takes at most {} arguments", definition.name, parameters);
    }
    // A macro can outlive its scope by way of a namespace.
    scopes_.push_back({std::min(macro.position(), current_scope())});
    for (size_t i = 0; i < parameters; ++i) {
      const Node& parameter = definition.children[i];
      const bool given = i < arguments.positional.size() || find_member(arguments.named, parameter.name) != nullptr;
      define(parameter.name, given || parameter.children.empty()
                                 ? arguments.get(i, parameter.name, Value::undefined(parameter.name))
                                 : evaluate(parameter.children[0]));
    }
    Value text = evaluate(definition.children.back());
    scopes_.pop_back();
    return text;
  }

  std::vector<Scope> scopes_;
  std::deque<Members> namespaces_;
  std::string output_;
  std::optional<std::time_t> now_;
  int line_ = 0, depth_ = 0;
};

}  // namespace

std::string render(const Node& root, Members variables, std::optional<std::time_t> now) {
  return Renderer(std::move(variables), now).run(root);
}

}  // namespace bitsmith::jinja
