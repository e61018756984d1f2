#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace bitsmith::jinja {

inline constexpr int kMaxTemplateBytes = 1'000'000;
inline constexpr int kMaxSyntaxDepth = 100;

// A statement or an expression. The comments list the children.
struct Node {
  enum class Kind {
    kBlock,  // statements
    kPrint,  // expression
    kIf,     // condition, block, condition, block, ... and perhaps a last block
    kFor,    // target, sequence, filter, body, the block for an empty sequence
    kSet,    // target, expression
    kMacro,  // a kNamed for each parameter, with its default if it has one; then a kCapture
    kWith,   // a kSet for each name, then a block
    kBreak,
    kContinue,
    kCapture,  // a block, whose output is the value
    kConstant,
    kVariable,
    kList,      // items
    kTuple,     // items
    kDict,      // key, value, key, value, ...
    kItem,      // container, key; its name is "." if it was written as an attribute
    kSlice,     // sequence, start, stop, step
    kCall,      // callee, arguments
    kFilter,    // value, arguments
    kTest,      // value, arguments
    kNamed,     // the value of a named argument
    kSpread,    // a mapping, whose members are named arguments
    kUnpack,    // a sequence, whose items are arguments
    kNot,       // operand
    kAnd,       // left, right
    kOr,        // left, right
    kChoice,    // if true, condition, if false
    kOperator,  // left, right
    kCompare,   // an operand, then a kNamed for each further symbol and operand
  };

  Kind kind;
  int line = 0, depth = 1;
  std::string name;  // of the variable, macro, filter, test or argument; an operator's symbol
  Value constant;
  std::vector<Node> children;
};

// Syntax that is not supported is an error that names it and its line.
Node parse_template(std::string_view source);

}  // namespace bitsmith::jinja
