// Records the operators of one forward pass, and runs them again with no Python between them.
//
// Each storage that the pass creates, and each input, becomes a slot. A recorded argument is a view
// of its slot, so a replay only points the slot at new memory, and runs no view operator.
// Any other tensor, such as a weight or the KV cache, is kept as it is.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <torch/custom_class.h>

#include <sstream>

#include "tensors.h"

namespace anycard {
namespace {

using c10::IValue;
using torch::jit::Stack;

// Of the keys that see every operator, this is the one that torch leaves to others.
constexpr c10::DispatchKey kRecording = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKeySet kAfterRecording(c10::DispatchKeySet::FULL_AFTER, kRecording);

template <class Visit>
void for_tensors(at::ArrayRef<IValue> values, const Visit& visit) {
  for (const IValue& value : values) {
    if (value.isList()) for_tensors(value.toListRef(), visit);
    else if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  }
}

bool same_layout(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() && a.strides() == b.strides();
}

bool is_in(const c10::OperatorHandle& op, std::string_view space) {
  return op.operator_name().getNamespace() == space;
}

// vLLM writes the operators of its own namespace in Python. Like torch's composite operators, they
// only call others, and those are what we record.
bool only_calls_others(const c10::OperatorHandle& op) {
  if (is_in(op, "vllm")) return true;
  return is_in(op, "aten") && !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

// Whether a later pass could hand Python another value or another shape.
bool depends_on_data(const c10::OperatorHandle& op, at::ArrayRef<IValue> arguments) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::index") {
    bool has_mask = false;
    for_tensors(arguments.slice(1), [&](const Tensor& by) { has_mask |= by.element_size() == 1; });
    return has_mask;
  }
  // `lift_fresh` follows a tensor that was filled from Python's data, behind the dispatcher's back.
  return name == "aten::lift_fresh" || name == "aten::set_" ||
         op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

class Tape : public torch::CustomClassHolder {
 public:
  static inline thread_local Tape* recording = nullptr;

  void start() {
    recording = this;
    c10::impl::tls_set_dispatch_key_included(kRecording, true);
  }

  // The same memory under a storage of its own, which the pass must use in place of `given`.
  Tensor add_input(const Tensor& given, bool may_change_size) {
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecording);
    const auto keep = [given](void*) {};
    const Tensor alias = at::from_blob(given.data_ptr(), given.sizes(), given.strides(), keep, given.options());
    const int slot = add_slot(alias);
    inputs_.push_back({slot, in_slot(alias), may_change_size});
    return alias;
  }

  void refuse(std::string reason) {
    if (refusal_.empty()) refusal_ = std::move(reason);
  }

  // Returns why the pass cannot be replayed, or an empty string.
  std::string stop(const std::optional<Tensor>& output) {
    c10::impl::tls_set_dispatch_key_included(kRecording, false);
    recording = nullptr;
    if (!output) refuse("it does not return one tensor");
    else output_ = in_slot(*output);
    for (int slot = 0; slot < std::ssize(slots_); ++slot) {
      const size_t last = slots_[slot].last_use;
      if (last < calls_.size()) calls_[last].releases.push_back(slot);
    }
    originals_.clear();
    return refusal_;
  }

  void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!refusal_.empty() || only_calls_others(op)) return op.redispatchBoxed(keys & kAfterRecording, stack);
    const c10::impl::ExcludeDispatchKeyGuard unrecorded(kRecording);
    const c10::FunctionSchema& schema = op.schema();
    const Stack arguments(stack->end() - schema.arguments().size(), stack->end());
    if (depends_on_data(op, arguments)) refuse(schema.name() + " depends on a tensor's values");
    Call call{op};
    for (const IValue& argument : arguments) call.arguments.push_back(in_slots(argument));
    std::vector<std::pair<Tensor, size_t>> given;
    for_tensors(arguments, [&](const Tensor& one) { given.emplace_back(one, one.storage().nbytes()); });

    op.redispatchBoxed(keys & kAfterRecording, stack);

    for (const auto& [one, bytes] : given) {
      if (one.storage().nbytes() != bytes) refuse(schema.name() + " resizes a tensor");
    }
    const auto results = torch::jit::last(*stack, schema.returns().size());
    for (const IValue& result : results) {
      if (!result.isTensor() && !result.isTensorList() && !result.isNone()) {
        refuse(schema.name() + " returns a value to Python");
      }
    }
    int count = 0;
    for_tensors(results, [&](const Tensor& result) {
      const auto aliases = [&](const auto& one) { return result.is_alias_of(one.first); };
      if (!originals_.contains(storage_of(result)) && std::ranges::none_of(given, aliases)) {
        const int slot = add_slot(result);
        call.results.push_back({count, slot, in_slot(result)});
      }
      ++count;
    });
    const bool writes = schema.is_mutable() && !op.hasTag(at::Tag::inplace_view);
    const bool is_view = is_in(op, "aten") && count && call.results.empty() && !writes;
    if (!is_view) calls_.push_back(std::move(call));
  }

  // Returns nothing, and has run nothing, if an input differs from the recorded one in its layout.
  std::optional<Tensor> replay(const std::vector<Tensor>& inputs) {
    TORCH_CHECK(inputs.size() == inputs_.size() && refusal_.empty() && output_.defined());
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (!inputs_[at].may_change_size && !same_layout(inputs[at], inputs_[at].layout)) return {};
      slots_[inputs_[at].slot].point_at(inputs[at], inputs[at].data_ptr());
    }
    Stack stack;
    for (const Call& call : calls_) {
      stack = call.arguments;
      call.op.callBoxed(stack);
      int count = 0;
      auto wanted = call.results.begin();
      for_tensors(stack, [&](const Tensor& result) {
        if (wanted == call.results.end() || wanted->position != count++) return;
        TORCH_CHECK(same_layout(result, wanted->layout) &&
                        result.storage_offset() == wanted->layout.storage_offset(),
                    call.op.operator_name(), " changed its result's shape. Set enforce-eager.");
        slots_[wanted++->slot].point_at(result, result.storage().mutable_data());
      });
      for (int slot : call.releases) slots_[slot].point_at({}, nullptr);
    }
    return output_.clone();
  }

  // A line for each call. Two tapes with the same text do the same.
  std::string describe() const {
    std::ostringstream text;
    text.precision(17);
    for (const Call& call : calls_) {
      text << call.op.operator_name();
      describe(call.arguments, text);
      text << '\n';
    }
    describe({output_}, text);
    return text.str();
  }

 private:
  struct Slot {
    c10::Storage storage;
    size_t last_use = 0;
    Tensor owner;

    void point_at(Tensor tensor, void* data) {
      owner = std::move(tensor);
      storage.set_data_ptr_noswap({data, at::kCPU});
    }
  };

  struct Input {
    int slot;
    Tensor layout;
    bool may_change_size;
  };

  struct Result {
    int position, slot;
    Tensor layout;
  };

  struct Call {
    c10::OperatorHandle op;
    Stack arguments;
    std::vector<Result> results;
    std::vector<int> releases;
  };

  static const void* storage_of(const Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

  int add_slot(const Tensor& original) {
    const int slot = slots_.size();
    const size_t bytes = original.storage().nbytes();
    slots_.push_back({c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(nullptr, at::kCPU))});
    slot_numbers_[slots_.back().storage.unsafeGetStorageImpl()] = slot;
    originals_[storage_of(original)] = {slot, original.storage()};
    return slot;
  }

  Tensor in_slot(const Tensor& tensor) {
    const auto found = originals_.find(storage_of(tensor));
    if (found == originals_.end()) return tensor;
    Slot& slot = slots_[found->second.first];
    slot.last_use = calls_.size();
    const auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(slot.storage), tensor.key_set(), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return view;
  }

  IValue in_slots(const IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) return in_slot(value.toTensor());
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& one : value.toListRef()) list.push_back(in_slots(one));
    return list;
  }

  void describe(at::ArrayRef<IValue> values, std::ostream& text) const {
    text << '(';
    for (const IValue& value : values) {
      if (value.isList()) describe(value.toListRef(), text);
      else if (!value.isTensor()) text << value;
      else if (value.toTensor().defined()) describe(value.toTensor(), text);
      text << ' ';
    }
    text << ')';
  }

  void describe(const Tensor& tensor, std::ostream& text) const {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return void(text << tensor.item());
    const auto found = slot_numbers_.find(storage_of(tensor));
    if (found == slot_numbers_.end()) text << tensor.const_data_ptr();
    else text << '$' << found->second << '+' << tensor.storage_offset();
    const auto varies = [&](const Input& one) { return one.may_change_size && tensor.is_alias_of(one.layout); };
    if (std::ranges::none_of(inputs_, varies)) text << tensor.scalar_type() << tensor.sizes() << tensor.strides();
  }

  std::vector<Slot> slots_;
  std::vector<Input> inputs_;
  std::vector<Call> calls_;
  Tensor output_;
  std::string refusal_;
  std::unordered_map<const void*, int> slot_numbers_;
  // While it records, it holds every storage, so that no address can stand for two of them.
  std::unordered_map<const void*, std::pair<int, c10::Storage>> originals_;
};

void record(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  // Torch hands its dispatch keys to some threads of its own, which record nothing.
  if (Tape::recording) Tape::recording->record(op, keys, stack);
  else op.redispatchBoxed(keys & kAfterRecording, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, every) {
  every.fallback(torch::CppFunction::makeFromBoxedFunction<record>());
}

TORCH_LIBRARY_FRAGMENT(anycard_cpu, ops) {
  ops.class_<Tape>("Tape")
      .def(torch::init<>())
      .def("start", &Tape::start)
      .def("add_input", &Tape::add_input)
      .def("refuse", &Tape::refuse)
      .def("stop", &Tape::stop)
      .def("replay", &Tape::replay)
      .def("describe", [](const c10::intrusive_ptr<Tape>& tape) { return tape->describe(); });
}

}  // namespace anycard
