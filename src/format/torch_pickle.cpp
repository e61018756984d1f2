#include "format/torch_pickle.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>

#include "base/error.h"

namespace bitsmith {

namespace {

constexpr size_t kMaxPickleValues = 4'000'000, kMaxPickledAxes = 8, kMaxPickledName = 1024;
// As in safetensors: low enough that no sum or product of sizes overflows.
constexpr int64_t kMaxPickledSize = int64_t{1} << 48;

struct TorchType {
  std::string_view storage, dtype, name;  // its class of storage, its name in torch, and that in safetensors
  int bytes;
};

constexpr TorchType kTorchTypes[] = {{"FloatStorage", "float32", "F32", 4},      {"HalfStorage", "float16", "F16", 2},
                                     {"BFloat16Storage", "bfloat16", "BF16", 2}, {"DoubleStorage", "float64", "F64", 8},
                                     {"LongStorage", "int64", "I64", 8},         {"IntStorage", "int32", "I32", 4},
                                     {"ShortStorage", "int16", "I16", 2},        {"CharStorage", "int8", "I8", 1},
                                     {"ByteStorage", "uint8", "U8", 1},          {"BoolStorage", "bool", "BOOL", 1},
                                     {"UntypedStorage", "uint8", "U8", 1},       {"", "float8_e4m3fn", "F8_E4M3", 1},
                                     {"", "float8_e5m2", "F8_E5M2", 1}};

struct PickleValue {
  enum class Kind { kOther, kInteger, kText, kTuple, kDictionary, kFunction, kType, kStorage, kTensor };
  Kind kind = Kind::kOther;
  int64_t integer = 0;
  std::string_view text = {};
  const TorchType* type = nullptr;
  std::vector<PickleValue*> items = {};  // a dictionary's are keys and values in turn
};

class PickleMachine {
 public:
  PickleMachine(std::string_view pickle, std::string_view name) : left_(pickle), name_(name) {}

  std::vector<PickledTensor> run() {
    for (char code = take(1)[0]; code != '.'; code = take(1)[0]) step(code);
    const std::vector<PickleValue*>& entries = as(Kind::kDictionary, pop()).items;
    std::vector<PickledTensor> tensors;
    for (size_t i = 0; i + 1 < entries.size(); i += 2) {
      const std::string_view key = as(Kind::kText, entries[i]).text;
      if (entries[i + 1]->kind != Kind::kTensor) {
        fail(ErrorKind::kInput, "{}: its entry '{:.100}' is no tensor; save the model with save_pretrained", name_,
             key);
      }
      require(key.size() <= kMaxPickledName && tensors.size() < kMaxPickleValues / 8);
      tensors.push_back(tensor_of(key, *entries[i + 1]));
    }
    return tensors;
  }

 private:
  using Kind = PickleValue::Kind;

  void require(bool holds) const {
    if (!holds)
      fail(ErrorKind::kInput, "{}: its list of tensors is damaged, or is no state dict; fetch the file again", name_);
  }

  std::string_view take(uint64_t bytes) {
    require(bytes <= left_.size());
    const std::string_view taken = left_.substr(0, bytes);
    left_.remove_prefix(bytes);
    return taken;
  }

  uint64_t take_number(uint64_t bytes) {
    require(bytes <= sizeof(uint64_t));
    uint64_t number = 0;
    for (int shift = 0; const unsigned char byte : take(bytes))
      number |= uint64_t{byte} << std::exchange(shift, shift + 8);
    return number;
  }

  std::string_view take_line() {
    const std::string_view line = take(left_.find('\n'));
    take(1);
    return line;
  }

  void push(PickleValue* value) {
    require(stack_.size() + marks_.size() + memo_.size() + values_.size() < kMaxPickleValues);
    stack_.push_back(value);
  }
  void push(PickleValue value) { push(&values_.emplace_back(std::move(value))); }
  void push_integer(uint64_t number) { push({Kind::kInteger, static_cast<int64_t>(number)}); }

  PickleValue* top() const {
    require(!stack_.empty());
    return stack_.back();
  }

  std::vector<PickleValue*> pop(size_t count) {
    require(count <= stack_.size());
    std::vector<PickleValue*> popped(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }
  PickleValue* pop() { return pop(1)[0]; }

  std::vector<PickleValue*> pop_to_mark() {
    require(!marks_.empty());
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  PickleValue& as(Kind kind, PickleValue* value, size_t least_items = 0) const {
    require(value->kind == kind && value->items.size() >= least_items);
    return *value;
  }

  void remember(uint64_t index) {
    require(memo_.size() < kMaxPickleValues);
    memo_[index] = top();
  }

  void recall(uint64_t index) {
    require(memo_.contains(index));
    push(memo_[index]);
  }

  void set_items(const std::vector<PickleValue*>& pairs) {
    std::vector<PickleValue*>& items = as(Kind::kDictionary, top()).items;
    require(pairs.size() % 2 == 0 && items.size() < kMaxPickleValues);
    items.insert(items.end(), pairs.begin(), pairs.end());
  }

  // The codes are those of Python's pickletools, protocols 2 to 5.
  void step(char code) {
    switch (code) {
      case '\x80': take(1); break;
      case '\x95': take(8); break;
      case '(':
        require(marks_.size() < kMaxPickleValues);
        marks_.push_back(stack_.size());
        break;
      case 'N':
      case '\x88':
      case '\x89': push(PickleValue{}); break;
      case 'G':
        take(8);
        push(PickleValue{});
        break;
      case 'K': push_integer(take_number(1)); break;
      case 'M': push_integer(take_number(2)); break;
      case 'J': push({Kind::kInteger, static_cast<int32_t>(take_number(4))}); break;
      case '\x8a': push_integer(take_number(take_number(1))); break;
      case 'X': push({.kind = Kind::kText, .text = take(take_number(4))}); break;
      case '\x8c': push({.kind = Kind::kText, .text = take(take_number(1))}); break;
      case ')': push({Kind::kTuple}); break;
      case '\x85':
      case '\x86':
      case '\x87': push({.kind = Kind::kTuple, .items = pop(code - '\x84')}); break;
      case 't': push({.kind = Kind::kTuple, .items = pop_to_mark()}); break;
      case '}': push({Kind::kDictionary}); break;
      case 's': set_items(pop(2)); break;
      case 'u': set_items(pop_to_mark()); break;
      case 'q': remember(take_number(1)); break;
      case 'r': remember(take_number(4)); break;
      case '\x94': remember(memo_.size()); break;
      case 'h': recall(take_number(1)); break;
      case 'j': recall(take_number(4)); break;
      case 'c': {
        const std::string_view module = take_line();
        push(named_object(module, take_line()));
        break;
      }
      case '\x93': {
        const std::vector<PickleValue*> parts = pop(2);
        push(named_object(as(Kind::kText, parts[0]).text, as(Kind::kText, parts[1]).text));
        break;
      }
      case 'Q': push_storage(); break;
      case 'R': call(); break;
      case 'b': pop(); break;  // a state dict's attributes, such as _metadata
      default:
        fail(ErrorKind::kInput,
             "{} holds more than tensors (pickle step 0x{:02x}); save the model with save_pretrained", name_,
             static_cast<unsigned char>(code));
    }
  }

  PickleValue named_object(std::string_view module, std::string_view name) const {
    const bool rebuilds = module == "torch._utils" && (name == "_rebuild_tensor_v2" || name == "_rebuild_tensor_v3" ||
                                                       name == "_rebuild_parameter");
    if (rebuilds || (module == "collections" && name == "OrderedDict")) return {.kind = Kind::kFunction, .text = name};
    for (const TorchType& type : kTorchTypes) {
      const bool matches = !name.empty() && (name == type.storage || name == type.dtype);
      if (matches && (module == "torch" || module == "torch.storage")) return {.kind = Kind::kType, .type = &type};
    }
    fail(ErrorKind::kInput,
         "{} asks for {:.60}.{:.60}, which is no tensor, and code is never run; save the model as safetensors", name_,
         module, name);
  }

  // ("storage", type, key, device, size)
  void push_storage() {
    const std::vector<PickleValue*>& id = as(Kind::kTuple, pop(), 3).items;
    push({Kind::kStorage, 0, as(Kind::kText, id[2]).text, as(Kind::kType, id[1]).type});
  }

  // A tensor's arguments are (storage, offset, shape, strides, requires_grad, hooks), and in version 3 its type.
  void call() {
    const std::vector<PickleValue*> both = pop(2);
    const std::string_view function = as(Kind::kFunction, both[0]).text;
    if (function == "OrderedDict") {
      require(as(Kind::kTuple, both[1]).items.empty());
      return push({Kind::kDictionary});
    }
    if (function == "_rebuild_parameter") return push(&as(Kind::kTensor, as(Kind::kTuple, both[1], 1).items[0]));
    const bool typed = function == "_rebuild_tensor_v3";
    const std::vector<PickleValue*>& arguments = as(Kind::kTuple, both[1], typed ? 7 : 4).items;
    const PickleValue& storage = as(Kind::kStorage, arguments[0]);
    push({Kind::kTensor,
          size_of(arguments[1]),
          storage.text,
          typed ? as(Kind::kType, arguments[6]).type : storage.type,
          {arguments[2], arguments[3]}});
  }

  int64_t size_of(PickleValue* value) const {
    const int64_t size = as(Kind::kInteger, value).integer;
    require(size >= 0 && size <= kMaxPickledSize);
    return size;
  }

  PickledTensor tensor_of(std::string_view name, const PickleValue& value) const {
    const std::vector<PickleValue*>& shape = as(Kind::kTuple, value.items[0]).items;
    const std::vector<PickleValue*>& strides = as(Kind::kTuple, value.items[1]).items;
    require(shape.size() == strides.size() && shape.size() <= kMaxPickledAxes && value.text.size() <= kMaxPickledName);
    PickledTensor tensor{{std::string(name), dtype_named(value.type->name)},
                         std::string(value.type->name),
                         value.type->bytes,
                         std::string(value.text),
                         value.integer};
    double elements = 1, reach = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const auto size = static_cast<double>(std::max<int64_t>(tensor.shape.emplace_back(size_of(shape[axis])), 1));
      elements *= size;
      reach += size * static_cast<double>(tensor.strides.emplace_back(size_of(strides[axis])));
    }
    require(std::max(elements, reach) <= static_cast<double>(kMaxPickledSize));
    return tensor;
  }

  std::string_view left_, name_;
  std::deque<PickleValue> values_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, PickleValue*> memo_;
};

}  // namespace

std::vector<PickledTensor> parse_torch_pickle(std::string_view pickle, std::string_view name) {
  return PickleMachine(pickle, name).run();
}

}  // namespace bitsmith
