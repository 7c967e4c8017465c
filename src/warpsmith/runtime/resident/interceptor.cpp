// The fast way in: a dispatcher fallback below autograd. For a call whose signature it knows, it
// allocates the results and appends a task to the open burst. All else is Python's: `calls.py`
// explains signatures, and `ring.py` the ring. The GIL guards everything here but the atomics.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/record_function.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/library.h>

#include <array>
#include <atomic>
#include <bit>
#include <deque>
#include <numeric>

namespace py = pybind11;

// Their headers would make the build much longer.
namespace torch::jit { py::object toPyObject(c10::IValue value); }
namespace torch::autograd { int get_current_graph_task_id(); }

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using Words = c10::SmallVector<int64_t, 64>;
using Numbers = std::vector<int64_t>;

constexpr DispatchKey KEY = DispatchKey::Fake;
enum Kind { OTHER, VIEW, FRESH, IN_PLACE };
enum Role { FIXED, NUMBER, SIZES };
enum Tag { TENSOR, CARRIED, LIST, NONE, BOOL, INT, DOUBLE, TEXT, DEVICE };
constexpr int64_t UNPLACED = -1, REFUSED = -2;

struct Plan {
    py::object body;
    std::vector<std::tuple<int, Numbers, Numbers>> results;  // dtype, sizes, order
    std::vector<std::pair<int64_t, Numbers>> bounds;
    int64_t place = REFUSED;
};

struct Hash {
    size_t operator()(const Words& words) const {
        size_t hash = 0;
        for (int64_t word : words) hash = (hash ^ word) * 0x9e3779b97f4a7c15ull + (hash >> 29);
        return hash;
    }
};

struct Operation {
    int kind = OTHER;
    bool collective = false;
    std::vector<int> roles;
    std::unordered_map<Words, Plan, Hash> plans;
};

int64_t span(const at::Tensor& x) {
    int64_t last = 0;
    for (int64_t d = 0; d < x.dim(); d++) last += (x.sizes()[d] - 1) * x.strides()[d];
    return last + 1;
}

int64_t address(const at::Tensor& x) { return (int64_t)x.const_data_ptr(); }

bool overlaps_unsafely(const at::Tensor& written, const at::Tensor& other) {
    const int64_t a = address(written), b = address(other);
    if (a >= b + span(other) * other.element_size()) return false;
    if (b >= a + span(written) * written.element_size()) return false;
    if (written.dtype() != other.dtype()) return true;
    int64_t step = 0;
    for (const at::Tensor* x : {&written, &other})
        for (int64_t d = 0; d < x->dim(); d++)
            if (x->sizes()[d] > 1) step = std::gcd(step, x->strides()[d]);
    if (step && (a - b) % (step * written.element_size())) return false;
    return a != b || written.sizes() != other.sizes() || written.strides() != other.strides();
}

// Each `add` is false if the call is PyTorch's.
struct Described {
    Words signature{(int64_t)c10::get_default_dtype_as_scalartype()}, words{0}, sizes;
    c10::SmallVector<const at::Tensor*, 6> tensors;

    void add_size(int64_t size) {
        const int64_t at = std::find(sizes.begin(), sizes.end(), size) - sizes.begin();
        if (size != 1 && at == (int64_t)sizes.size()) sizes.push_back(size);
        signature.push_back(size == 1 ? -1 : at);
    }

    bool add_tensor(const at::Tensor& x, c10::Device device) {
        constexpr DispatchKeySet special({DispatchKey::Python, DispatchKey::Functionalize,
                                          DispatchKey::Negative, DispatchKey::ZeroTensor, KEY});
        if (x.key_set().has_any(special) || x.device() != device) return false;
        if (x.layout() != at::kStrided || x.is_nested() || x.is_quantized()) return false;
        if (x.numel() == 0 || x.numel() > MOST_ELEMENTS || x.dim() > MOST_DIMS) return false;
        if (span(x) > INT32_MAX || !x.has_storage() || !x.storage().data()) return false;
        const bool dense = x.is_non_overlapping_and_dense();
        const auto strides = x.strides();
        signature.append({TENSOR, (int64_t)x.scalar_type(), dense, x.dim()});
        for (int64_t d = 0; d < x.dim(); d++) {
            add_size(x.sizes()[d]);
            int64_t smaller = 0;
            for (int64_t stride : strides) smaller += stride < strides[d];
            signature.push_back(strides[d] ? smaller : -1);
        }
        words.push_back(address(x));
        if (!dense) words.append(strides.begin(), strides.end());
        tensors.push_back(&x);
        return true;
    }

    bool add_number(int role, const c10::IValue& number) {
        if (number.isBool()) return signature.append({BOOL, number.toBool()}), true;
        if (!number.isInt() && !number.isDouble()) return false;
        const bool whole = number.isInt();
        const int64_t bits = whole ? number.toInt() : std::bit_cast<int64_t>(number.toDouble());
        if (role != NUMBER) return signature.append({whole ? INT : DOUBLE, bits}), true;
        const double value = whole ? bits : number.toDouble();
        int64_t magnitude = 0;
        for (double limit : {MAGNITUDES}) magnitude += std::abs(value) > limit;
        signature.append({CARRIED, whole, value < 0, value == value ? magnitude : -1});
        words.push_back(bits);
        return true;
    }

    // A Python number that was passed for a tensor.
    bool add_wrapped(int role, const at::Tensor& x) {
        switch (x.scalar_type()) {
            case at::kDouble: return add_number(role, *x.const_data_ptr<double>());
            case at::kLong: return add_number(role, *x.const_data_ptr<int64_t>());
            case at::kBool: return add_number(role, *x.const_data_ptr<bool>());
            default: return false;
        }
    }

    bool add_list(int role, c10::ArrayRef<c10::IValue> items) {
        if (items.size() > MOST_DIMS) return false;
        signature.append({LIST, (int64_t)items.size()});
        for (const c10::IValue& item : items) {
            if (!item.isInt()) return false;
            if (role != SIZES) signature.push_back(item.toInt());
            else if (item.toInt() < 1 || item.toInt() > MOST_ELEMENTS) return false;
            else add_size(item.toInt());
        }
        return true;
    }

    bool add(int role, const c10::IValue& value, c10::Device device) {
        if (value.isNone() || (value.isTensor() && !value.toTensor().defined()))
            return signature.push_back(NONE), true;
        if (value.isTensor()) {
            const at::Tensor& x = value.toTensor();
            const bool wrapped = x.unsafeGetTensorImpl()->is_wrapped_number();
            return wrapped ? x.is_cpu() && add_wrapped(role, x) : add_tensor(x, device);
        }
        if (value.isList()) return add_list(role, value.toListRef());
        if (value.isDevice()) {
            signature.append({DEVICE, (int64_t)value.toDevice().type(), value.toDevice().index()});
        } else if (value.isString()) {
            signature.append({TEXT, (int64_t)value.toStringRef().size()});
            signature.append(value.toStringRef().begin(), value.toStringRef().end());
        } else {
            return add_number(role, value);
        }
        return true;
    }
};

// Work that others queue behind an open burst must not be passed by tasks that join it later:
// such a task could read its result, or be given memory that it has not finished with.
std::atomic<int> others_running;
std::atomic<bool> others_ran;

struct Other : at::ObserverContext {
    Other() { others_running++; }
    ~Other() override { others_ran = true, others_running--; }
};

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction&) {
    return c10::impl::tls_is_dispatch_key_included(KEY) ? nullptr : std::make_unique<Other>();
}

// Recent results' memory, for later results: the allocator takes longer than the rest of a call.
// Reuse is safe in the stream's order, as the allocator's own is. Work that is not ours may have
// lent a block to another stream, so all are dropped after it.
class Recycler {
  public:
    c10::Storage take(size_t bytes) const {
        for (const c10::Storage& storage : recent)
            if (storage && storage.nbytes() == bytes && is_forgotten(storage)) return storage;
        return {};
    }

    // Each swaps first, since freeing a storage may run Python.
    void add(const c10::Storage& storage) { std::exchange(recent[next++ % recent.size()], storage); }
    void drop() {
        if (std::exchange(next, 0)) std::exchange(recent, {});
    }

  private:
    std::array<c10::Storage, 8> recent;
    size_t next = 0;

    static bool is_forgotten(const c10::Storage& storage) {
        c10::StorageImpl* memory = storage.unsafeGetStorageImpl();
        return storage.use_count() == 1 && memory->resizable() &&
               !memory->pyobj_slot()->load_pyobj();  // Python may hold it weakly
    }
};

class Interceptor;
std::atomic<Interceptor*> current;

class Interceptor {
  public:
    // An index of -1 is the host.
    Interceptor(py::object python, int64_t control, int index, int64_t stream)
        : python(python), control((int64_t*)control), on_host(index < 0), stream(stream),
          device(on_host ? c10::Device(at::kCPU) : c10::Device(at::kCUDA, index)) {}

    // Whether this thread's observers were switched off. Ours is for other threads, and would slow
    // down each call here.
    bool open() {
        if (!blocks) watched = at::hasGlobalCallbacks();
        const bool quiet = !watched && !at::hasThreadLocalCallbacks() && at::isRecordFunctionEnabled();
        if (quiet) at::enableRecordFunction(false);
        if (blocks++) return quiet;
        current = this;
        observer = at::addGlobalCallback(
            at::RecordFunctionCallback(observe).scopes({at::RecordScope::FUNCTION}));
        return quiet;
    }

    void close(bool quiet) {
        if (quiet) at::enableRecordFunction(true);
        if (current != this) return;  // in a forked child
        if (--blocks == 0) at::removeCallback(observer), current = nullptr;
        if (on_host) settle();
        recycler.drop();
    }

    void call(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
        Described found;
        Operation* unknown = nullptr;
        bool view;
        // A profiler has started inside the block.
        if (at::hasThreadLocalCallbacks() && !at::isRecordFunctionEnabled()) at::enableRecordFunction();
        {
            py::gil_scoped_acquire gil;
            Operation& operation = operation_of(op);
            const bool ordinary = !keys.has(DispatchKey::Python);
            view = operation.kind == VIEW && ordinary;
            const bool candidate = !view && is_ordered(operation) && operation.kind >= FRESH;
            if (candidate && ordinary && describe(operation, *stack, found)) {
                const auto known = operation.plans.find(found.signature);
                if (known == operation.plans.end()) unknown = &operation;
                else if (ready(known->second, found))
                    return submit(operation, known->second, found, *stack);
            }
            if (!view) settle();
        }
        if (view) return op.redispatchBoxed(keys, stack);
        torch::jit::Stack arguments;
        if (unknown) arguments.assign(stack->end() - unknown->roles.size(), stack->end());
        {
            Other running;  // autograd may have a second thread in this block
            op.redispatchBoxed(keys, stack);
        }
        if (unknown) learn(op, *unknown, found.signature, arguments, *stack);
    }

  private:
    py::object python;
    int64_t* control;
    bool on_host;
    int64_t stream;
    c10::Device device;
    int blocks = 0, signatures = 0;
    at::CallbackHandle observer = 0;
    bool watched = false;  // by an observer that is not ours
    Recycler recycler;
    std::unordered_map<c10::OperatorHandle, Operation> operations;
    std::deque<std::pair<int64_t, c10::Storage>> held;  // on the host, until the ring is that far

    int64_t read(int place) const { return __atomic_load_n(control + place, __ATOMIC_ACQUIRE); }
    bool is_open() const { return read(HEAD) != read(CLOSED); }

    Operation& operation_of(const c10::OperatorHandle& op) {
        if (const auto known = operations.find(op); known != operations.end()) return known->second;
        Operation made;
        made.collective = op.operator_name().name.starts_with("c10d::");
        if (const auto& name = op.operator_name(); name.name.starts_with("aten::"))
            std::tie(made.kind, made.roles) =
                python.attr("classify")(name.name.substr(6), name.overload_name)
                    .cast<std::pair<int, std::vector<int>>>();
        return operations.emplace(op, std::move(made)).first->second;
    }

    bool describe(const Operation& operation, const torch::jit::Stack& stack, Described& found) {
        const c10::IValue* values = stack.data() + stack.size() - operation.roles.size();
        for (size_t n = 0; n < operation.roles.size(); n++)
            if (!found.add(operation.roles[n], values[n], device)) return false;
        if (operation.kind == IN_PLACE) {
            if (found.tensors.empty() || found.tensors[0] != &values[0].toTensor()) return false;
            for (size_t n = 1; n < found.tensors.size(); n++)
                if (overlaps_unsafely(*found.tensors[0], *found.tensors[n])) return false;
            found.words[1] = (int64_t)found.tensors[0]->mutable_data_ptr();  // ends a lazy copy
        }
        return true;
    }

    bool is_current() const {
        if (on_host) return true;
        const c10::impl::VirtualGuardImpl gpu(device.type());
        return gpu.getDevice() == device && gpu.getStream(device).id() == stream;
    }

    bool is_ordered(const Operation& operation) {
        const bool here = is_current();
        if (operation.collective || (!here && torch::autograd::get_current_graph_task_id() >= 0))
            control[SUSPENDED] = 1;
        return here && !read(SUSPENDED);
    }

    bool ready(Plan& plan, const Described& found) {
        if (plan.place == REFUSED) return false;
        for (const auto& [most, factors] : plan.bounds) {
            int64_t product = 1;
            for (int64_t n : factors)
                if ((product *= found.sizes[n]) > most) return false;
        }
        if (plan.place == UNPLACED)
            plan.place =
                python.attr("place_of")(plan.body).cast<std::optional<int64_t>>().value_or(REFUSED);
        return plan.place != REFUSED;
    }

    at::Tensor allocate(int dtype, const Numbers& places, const Numbers& order, const Words& sizes) {
        c10::SmallVector<int64_t, MOST_DIMS> shape, strides(places.size());
        for (int64_t n : places) shape.emplace_back(n < 0 ? 1 : sizes[n]);
        int64_t step = 1;
        for (int64_t d : order) strides[d] = step, step *= places[d] < 0 ? 1 : sizes[places[d]];
        const DispatchKeySet backend(on_host ? DispatchKey::CPU : DispatchKey::CUDA);
        const caffe2::TypeMeta type = c10::scalarTypeToTypeMeta((at::ScalarType)dtype);
        c10::Storage memory = recycler.take(step * type.itemsize());
        if (others_running || others_ran || !is_open()) recycler.drop(), memory = {};
        if (memory) {
            auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(memory), backend, type);
            made.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
            return made;
        }
        at::Tensor made = at::_ops::empty_strided::redispatch(
            backend, c10::fromIntArrayRefUnchecked(shape), c10::fromIntArrayRefUnchecked(strides),
            (at::ScalarType)dtype, at::kStrided, device, std::nullopt);
        recycler.add(made.storage());
        return made;
    }

    void submit(const Operation& operation, const Plan& plan, Described& found,
                torch::jit::Stack& stack) {
        Words& task = found.words;
        task.append(found.sizes.begin(), found.sizes.end());
        c10::SmallVector<at::Tensor, 3> results;
        for (const auto& [dtype, places, order] : plan.results) {
            results.push_back(allocate(dtype, places, order, found.sizes));
            task.push_back(address(results.back()));
        }
        if (results.empty()) results.push_back(*found.tensors[0]);
        task[0] = plan.place << 16 | task.size();
        auto hold = [&] {
            if (!on_host) return;
            release();
            for (const at::Tensor* x : found.tensors) held.emplace_back(read(HEAD), x->storage());
            for (const at::Tensor& x : results) held.emplace_back(read(HEAD), x.storage());
        };
        try {
            push(task);
        } catch (...) {
            hold();
            throw;
        }
        hold();
        torch::jit::drop(stack, operation.roles.size());
        for (at::Tensor& x : results) stack.emplace_back(std::move(x));
    }

    void push(const Words& task) {
        const bool running = others_running > 0;  // read first: the flag is set as they finish
        const bool alone = others_ran.exchange(false) || running;
        const int64_t head = read(HEAD), end = head + task.size();
        if (alone || read(BUSY) || !is_open() || end - read(DONE) + SPARE > RING) {
            const py::bytes bytes((const char*)task.data(), 8 * task.size());
            python.attr("push")(bytes, py::none(), alone);
            return;
        }
        for (size_t n = 0; n < task.size(); n++) control[CONTROL + (head + n) % RING] = task[n];
        __atomic_store_n(control + HEAD, end, __ATOMIC_RELEASE);
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        if (read(LEAVING) != read(BURST)) return;
        try {
            python.attr("restart")();
        } catch (const py::error_already_set&) {  // Ctrl-C must not leave the task behind
            python.attr("restart")();
            throw;
        }
    }

    void settle() {
        if (is_open() || read(BUSY) || (on_host && read(DONE) != read(HEAD))) python.attr("settle")();
        release();
        recycler.drop();
    }

    void release() {
        const int64_t done = held.empty() ? 0 : read(DONE);
        while (!held.empty() && held.front().first <= done) {
            const c10::Storage last = std::move(held.front().second);  // freeing it may run Python
            held.pop_front();
        }
    }

    void learn(const c10::OperatorHandle& op, Operation& operation, const Words& signature,
               const torch::jit::Stack& arguments, const torch::jit::Stack& stack) {
        py::gil_scoped_acquire gil;
        if (signatures == MOST_SIGNATURES) return;
        py::list values, results;
        for (const c10::IValue& value : arguments) values.append(torch::jit::toPyObject(value));
        for (size_t n = stack.size() - op.schema().returns().size(); n < stack.size(); n++)
            results.append(torch::jit::toPyObject(stack[n]));
        const auto& name = op.operator_name();
        const py::object learned =
            python.attr("learn")(name.name.substr(6), name.overload_name, values, results);
        Plan plan;
        if (!learned.is_none()) {
            const auto parts = learned.cast<py::tuple>();
            plan = {parts[0], parts[1].cast<decltype(plan.results)>(),
                    parts[2].cast<decltype(plan.bounds)>(), UNPLACED};
        }
        signatures += signatures < MOST_SIGNATURES && operation.plans.emplace(signature, plan).second;
    }
};

void intercept(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard within(KEY);
    keys = keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, KEY);
    if (Interceptor* interceptor = current) interceptor->call(op, keys, stack);
    else op.redispatchBoxed(keys, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, Fake, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

PYBIND11_MODULE(warpsmith_interceptor, module) {
    // Never deleted: another thread may be inside a call as the last block closes.
    py::class_<Interceptor, std::unique_ptr<Interceptor, py::nodelete>>(module, "Interceptor")
        .def(py::init<py::object, int64_t, int, int64_t>())
        .def("open", &Interceptor::open)
        .def("close", &Interceptor::close);
    module.def("forget", [] { current = nullptr; });
}
