#include "text/jinja/parser.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>

#include "base/error.h"
#include "base/utf8.h"
#include "text/jinja/lexer.h"

namespace bitsmith::jinja {

namespace {

using Words = std::initializer_list<std::string_view>;

void adopt(Node& parent, Node child) {
  parent.depth = std::max(parent.depth, child.depth + 1);
  if (parent.depth > 2 * kMaxSyntaxDepth) {
    refuse_syntax(parent.line, fmt::format("an expression is more than {} operations deep", 2 * kMaxSyntaxDepth));
  }
  parent.children.push_back(std::move(child));
}

// Reads expressions by recursive descent, with Jinja's order of precedence.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::string_view source) : lexemes_(split_template(source)) {}

 protected:
  using enum Node::Kind;
  using Lex = Lexeme::Kind;

  // Counts one level of the parser's own recursion while it lives.
  class Level {
   public:
    explicit Level(ExpressionParser& parser) : depth_(++parser.depth_) {
      if (depth_ > kMaxSyntaxDepth) {
        refuse_syntax(parser.peek().line, fmt::format("nested more than {} levels deep", kMaxSyntaxDepth));
      }
    }
    ~Level() { --depth_; }

   private:
    int& depth_;
  };

  const Lexeme& peek(size_t ahead = 0) const { return lexemes_[std::min(next_ + ahead, lexemes_.size() - 1)]; }
  const Lexeme& take() { return lexemes_[std::min(next_++, lexemes_.size() - 1)]; }

  bool sees(Words words, size_t ahead = 0) const {
    const Lexeme& next = peek(ahead);
    return (next.kind == Lex::kName || next.kind == Lex::kSymbol) &&
           std::find(words.begin(), words.end(), next.text) != words.end();
  }
  bool accept(std::string_view word) {
    if (!sees({word})) return false;
    take();
    return true;
  }
  void expect(std::string_view word) {
    if (!accept(word)) refuse_next(fmt::format("'{}'", word));
  }
  const std::string& expect(Lex kind, std::string_view description) {
    if (peek().kind != kind) refuse_next(description);
    return take().text;
  }
  const std::string& expect_name() { return expect(Lex::kName, "a name"); }
  [[noreturn]] void refuse_next(std::string_view wanted) const {
    refuse_syntax(peek().line, fmt::format("expected {}, found '{}'", wanted, peek().text.substr(0, 40)));
  }

  Node leaf(Node::Kind kind, std::string_view name = {}) const { return {kind, peek().line, 1, std::string(name)}; }
  Node constant(Value value) const { return {kConstant, peek().line, 1, {}, std::move(value)}; }
  Node above(Node child, Node::Kind kind, std::string_view name = {}) const {
    Node parent = leaf(kind, name);
    adopt(parent, std::move(child));
    return parent;
  }

  // One expression, or several with commas between them.
  Node tuple(bool with_choice = true) {
    Node node = with_choice ? expression() : binary(0);
    if (!sees({","})) return node;
    node = above(std::move(node), kTuple);
    while (accept(",") && !sees({")"}) && peek().kind != Lex::kClose)
      adopt(node, with_choice ? expression() : binary(0));
    return node;
  }

  Node expression() {
    const Level level(*this);
    Node node = binary(0);
    while (accept("if")) {
      node = above(std::move(node), kChoice);
      adopt(node, binary(0));
      adopt(node, accept("else") ? expression() : constant({}));
    }
    return node;
  }

  // The filter whose name is next.
  Node filter(Node subject) {
    Node node = above(std::move(subject), kFilter, expect_name());
    if (accept("(")) arguments(node);
    return node;
  }

 private:
  Node filters(Node node) {
    while (sees({"|", "is"})) {
      node = accept("|") ? filter(std::move(node)) : test(std::move(node));
    }
    return node;
  }

  static constexpr int kNotPrecedence = 2, kComparePrecedence = 3;

  // Of the next lexeme as a binary operator, or -1.
  int precedence() const {
    if (sees({"or"})) return 0;
    if (sees({"and"})) return 1;
    if (sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1))) return kComparePrecedence;
    if (sees({"+", "-"})) return 4;
    if (sees({"~"})) return 5;
    if (sees({"*", "/", "//", "%"})) return 6;
    return sees({"**"}) ? 7 : -1;
  }

  Node binary(int lowest) {
    const Level level(*this);
    Node node = lowest <= kNotPrecedence && accept("not") ? above(binary(kNotPrecedence), kNot) : filters(unary());
    // In a < b < c the middle operand belongs to both comparisons, so a chain keeps its operands in one node.
    for (int rank = precedence(), before = -1; rank >= lowest; before = rank, rank = precedence()) {
      const std::string symbol = accept("not") ? "not " + take().text : take().text;
      if (rank != kComparePrecedence) {
        node = above(std::move(node), rank == 0 ? kOr : rank == 1 ? kAnd : kOperator, symbol);
        adopt(node, binary(rank + 1));
        continue;
      }
      if (before != kComparePrecedence) node = above(std::move(node), kCompare);
      adopt(node, above(binary(rank + 1), kNamed, symbol));
    }
    return node;
  }

  Node unary() {
    if (!sees({"-", "+"})) return postfix(primary());
    const Level level(*this);
    Node node = above(constant(Value::integer(take().text == "-" ? -1 : 1)), kOperator, "*");
    adopt(node, unary());
    return node;
  }

  Node test(Node subject) {
    expect("is");
    const bool negated = accept("not");
    Node node = above(std::move(subject), kTest, expect_name());
    const Lex next = peek().kind;
    if (accept("(")) {
      arguments(node);
    } else if (next == Lex::kString || next == Lex::kNumber || sees({"[", "{"}) ||
               (next == Lex::kName && !sees({"else", "or", "and"}))) {
      adopt(node, postfix(primary()));
    }
    return negated ? above(std::move(node), kNot) : std::move(node);
  }

  // Whether another item comes before `closing`. Reads the comma or the closing mark.
  bool more_before(std::string_view closing, bool is_first) {
    if (!is_first && !sees({closing})) expect(",");
    return !accept(closing);
  }

  void arguments(Node& call) {
    for (bool first = true; more_before(")", first); first = false) {
      if (accept("**")) {
        adopt(call, above(expression(), kSpread));
      } else if (accept("*")) {
        adopt(call, above(expression(), kUnpack));
      } else if (peek().kind == Lex::kName && sees({"="}, 1)) {
        const std::string& name = expect_name();
        expect("=");
        adopt(call, above(expression(), kNamed, name));
      } else {
        adopt(call, expression());
      }
    }
  }

  Node postfix(Node node) {
    while (sees({".", "[", "("})) {
      if (accept(".")) {
        node = above(std::move(node), kItem, ".");
        adopt(node, peek().kind == Lex::kNumber ? number() : constant(Value::string(expect_name())));
      } else if (accept("[")) {
        node = subscript(std::move(node));
      } else {
        expect("(");
        node = above(std::move(node), kCall);
        arguments(node);
      }
    }
    return node;
  }

  Node subscript(Node container) {
    Node node = above(std::move(container), kItem);
    adopt(node, sees({":"}) ? constant(Value::none()) : expression());
    if (sees({":"})) node.kind = kSlice;
    while (node.kind == kSlice && node.children.size() < 4) {
      adopt(node, accept(":") && !sees({":", "]"}) ? expression() : constant(Value::none()));
    }
    expect("]");
    return node;
  }

  Node number() {
    const std::string& text = take().text;
    if (text.find_first_of(".e") != std::string::npos) return constant(Value::real(std::strtod(text.c_str(), nullptr)));
    int64_t value = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc{}) {
      refuse_syntax(peek().line, "an integer does not fit in 64 bits");
    }
    return constant(Value::integer(value));
  }

  Node collection(Node::Kind kind, std::string_view closing) {
    Node node = leaf(kind);
    while (more_before(closing, node.children.empty())) {
      adopt(node, expression());
      if (kind != kDict) continue;
      expect(":");
      adopt(node, expression());
    }
    return node;
  }

  Node primary() {
    if (peek().kind == Lex::kNumber) return number();
    if (peek().kind == Lex::kString) {
      std::string text;
      while (peek().kind == Lex::kString) text += take().text;
      return constant(Value::string(text));
    }
    if (accept("true") || accept("True")) return constant(Value::boolean(true));
    if (accept("false") || accept("False")) return constant(Value::boolean(false));
    if (accept("none") || accept("None")) return constant(Value::none());
    if (accept("[")) return collection(kList, "]");
    if (accept("{")) return collection(kDict, "}");
    if (!accept("(")) return leaf(kVariable, expect(Lex::kName, "an expression"));
    Node node = sees({")"}) ? leaf(kTuple) : tuple();
    expect(")");
    return node;
  }

  std::vector<Lexeme> lexemes_;
  size_t next_ = 0;
  int depth_ = 0;
};

class StatementParser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  // Reads statements up to the tag that starts with one of `enders`, and leaves that word next.
  Node block(Words enders) {
    const Level level(*this);
    Node node = leaf(kBlock);
    while (peek().kind != Lex::kEnd) {
      const Lexeme& opening = take();
      if (opening.kind == Lex::kText) {
        adopt(node, above(constant(Value::string(opening.text)), kPrint));
        continue;
      }
      if (opening.kind == Lex::kOpenStatement && sees(enders)) return node;
      adopt(node, opening.kind == Lex::kOpenPrint ? above(tuple(), kPrint) : statement());
      close_tag();
    }
    if (enders.size() > 0) refuse_next(fmt::format("'{}'", *enders.begin()));
    return node;
  }

 private:
  void close_tag() { expect(Lex::kClose, "the end of the tag"); }

  Node body(Words enders) {
    accept(":");
    close_tag();
    return block(enders);
  }

  // A body that is rendered to a string, where break and continue cannot reach a loop outside it.
  Node captured_body(std::string_view ender) {
    const int loops = std::exchange(open_loops_, 0);
    Node node = above(body({ender}), kCapture);
    open_loops_ = loops;
    take();
    return node;
  }

  // Filters, and then the body that they apply to.
  Node filtered_body(std::string_view ender) {
    Node chain = leaf(kCapture);
    do {
      chain = filter(std::move(chain));
    } while (accept("|"));
    Node captured = captured_body(ender);
    const int below = captured.depth;
    Node* innermost = &chain;
    for (; innermost->kind == kFilter; innermost = innermost->children.data()) innermost->depth += below;
    *innermost = std::move(captured);
    return chain;
  }

  Node with_statement() {
    Node node = leaf(kWith);
    while (peek().kind != Lex::kClose) {
      if (!node.children.empty()) expect(",");
      Node assignment = above(leaf(kVariable, expect_name()), kSet);
      expect("=");
      adopt(assignment, expression());
      adopt(node, std::move(assignment));
    }
    adopt(node, body({"endwith"}));
    take();
    return node;
  }

  Node statement() {
    const std::string& word = expect_name();
    if (word == "if") return if_statement();
    if (word == "for") return for_statement();
    if (word == "set") return set_statement();
    if (word == "macro") return macro_statement();
    if (word == "with") return with_statement();
    if (word == "filter") return above(filtered_body("endfilter"), kPrint);
    if (word == "generation") return above(captured_body("endgeneration"), kPrint);
    if ((word == "break" || word == "continue") && open_loops_ > 0) return leaf(word == "break" ? kBreak : kContinue);
    refuse_syntax(peek().line, fmt::format("the tag '{}' is out of place or not supported", word.substr(0, 40)));
  }

  Node if_statement() {
    Node node = leaf(kIf);
    do {
      adopt(node, tuple(false));
      adopt(node, body({"endif", "elif", "else"}));
    } while (accept("elif"));
    if (accept("else")) adopt(node, body({"endif"}));
    take();
    return node;
  }

  // A name, a namespace's attribute, or a tuple of those.
  Node target() {
    const Level level(*this);
    Node all = leaf(kTuple);
    do {
      if (accept("(")) {
        adopt(all, target());
        expect(")");
        continue;
      }
      Node node = leaf(kVariable, expect_name());
      if (accept(".")) {
        node = above(std::move(node), kItem);
        adopt(node, constant(Value::string(expect_name())));
      }
      adopt(all, std::move(node));
    } while (accept(","));
    return all.children.size() == 1 ? std::move(all.children[0]) : std::move(all);
  }

  Node for_statement() {
    Node node = above(target(), kFor);
    expect("in");
    adopt(node, tuple(false));
    adopt(node, accept("if") ? expression() : constant(Value::boolean(true)));
    ++open_loops_;
    adopt(node, body({"endfor", "else"}));
    --open_loops_;
    adopt(node, accept("else") ? body({"endfor"}) : leaf(kBlock));
    take();
    return node;
  }

  Node set_statement() {
    Node node = above(target(), kSet);
    adopt(node, accept("=") ? tuple() : accept("|") ? filtered_body("endset") : captured_body("endset"));
    return node;
  }

  Node macro_statement() {
    Node node = leaf(kMacro, expect_name());
    expect("(");
    while (!accept(")")) {
      Node parameter = leaf(kNamed, expect_name());
      if (accept("=")) adopt(parameter, expression());
      adopt(node, std::move(parameter));
      if (!sees({")"})) expect(",");
    }
    adopt(node, captured_body("endmacro"));
    return node;
  }

  int open_loops_ = 0;
};

}  // namespace

Node parse_template(std::string_view source) {
  if (source.size() > kMaxTemplateBytes)
    fail(ErrorKind::kInput, "larger than the limit of {} bytes", kMaxTemplateBytes);
  if (!is_valid_utf8(source)) fail(ErrorKind::kInput, "not UTF-8; save it as UTF-8");
  return StatementParser(source).block({});
}

}  // namespace bitsmith::jinja
