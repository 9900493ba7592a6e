// Decides in one call whether a prepared step still holds, and reads the gradients' addresses.
//
// torch lets anyone replace, convert or resize a tensor between two steps. Asking each tensor from
// Python takes longer than a GPU needs for the whole step.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <tuple>
#include <vector>

#include "dlpack.h"

namespace fastkl {

namespace py = pybind11;

// A tensor's type, device, dtype, shape and strides.
class Signature {
 public:
  Signature() = default;
  Signature(PyObject* object, const dlpack::Tensor& tensor)
      : type(Py_TYPE(object)), device_type(tensor.device_type), device_id(tensor.device_id),
        dtype(tensor.dtype), shape(tensor.shape, tensor.shape + tensor.ndim),
        strides(tensor.strides, tensor.strides + tensor.ndim) {
    for (int d = 0; d < tensor.ndim; ++d) extent += (shape[d] - 1) * strides[d];
    if (std::count(shape.begin(), shape.end(), 0)) extent = 0;
  }

  bool matches(PyObject* object, const dlpack::Tensor& tensor) const {
    if (Py_TYPE(object) != type || tensor.dtype != dtype || tensor.device_type != device_type ||
        tensor.device_id != device_id || size_t(tensor.ndim) != shape.size()) {
      return false;
    }
    for (int d = 0; d < tensor.ndim; ++d) {
      // The stride of a dimension of one element means nothing, and autograd varies it.
      if (tensor.shape[d] != shape[d] || (shape[d] > 1 && tensor.strides[d] != strides[d])) {
        return false;
      }
    }
    return true;
  }

  PyTypeObject* type = nullptr;
  int32_t device_type = 0, device_id = 0;
  uint32_t dtype = 0;
  std::vector<int64_t> shape, strides;
  int64_t extent = 1;  // elements from the first to the last
};

// It owns no reference, which would hide a cycle from Python's collector. Its caller keeps every
// argument of the constructor alive and unchanged.
class Guard {
 public:
  using Objects = std::vector<py::handle>;
  using Items = std::vector<std::pair<py::handle, py::handle>>;
  // A parameter's state, the name of one of its tensors, and the tensor.
  using Entries = std::vector<std::tuple<py::handle, py::handle, py::handle>>;

  Guard(py::capsule exchange_api, py::handle tensor_type, py::handle storage_type,
        std::vector<Objects> groups, Items state, const Entries& state_entries,
        const Objects& state_buffers, const Objects& parameters,
        const std::vector<size_t>& rows, py::array_t<int64_t, py::array::c_style> table)
      : methods(tensor_type, storage_type),
        api(static_cast<const dlpack::ExchangeApi*>(
            PyCapsule_GetPointer(exchange_api.ptr(), dlpack::kCapsuleName))),
        groups(std::move(groups)), state(std::move(state)), addresses(table.mutable_data()) {
    if (!api) throw py::error_already_set();
    if (api->major != 1) throw std::runtime_error("this torch has a newer DLPack: upgrade fastkl");
    if (size_t(table.size()) != 2 * rows.size()) throw std::invalid_argument("a table's size");
    for (const auto& [dict, name, tensor] : state_entries) {
      entries.push_back({dict.ptr(), name.ptr(), watch(tensor.ptr())});
    }
    for (py::handle buffer : state_buffers) buffers.push_back(watch(buffer.ptr()));
    for (py::handle object : parameters) {
      Param& param = params.emplace_back(Param{watch(object.ptr())});
      const py::object grad = get(methods.grad, object.ptr());
      param.trainable = !grad.is_none() || requires_grad(object.ptr());
      param.grad = grad.is_none() ? param.tensor.signature : watch(grad.ptr()).signature;
      if (grad.is_none()) param.grad.type = reinterpret_cast<PyTypeObject*>(tensor_type.ptr());
    }
    for (size_t row = 0; row < rows.size(); ++row) params.at(rows[row]).row = row;
    if (!tensors_hold()) throw std::runtime_error("a tensor changed while the step was prepared");
  }

  bool holds(const py::list& groups_now, py::handle state_now) {
    return same_groups(groups_now) && same_state(state_now.ptr()) && tensors_hold();
  }

  bool follow_params() {
    for (const Param& param : params) {
      const auto at = address_of(param.tensor.object, param.tensor.signature);
      if (!at) return false;
      if (!param.row) continue;
      if (!has_storage(param.tensor.object, param.tensor.signature)) return false;
      addresses[2 * *param.row] = *at;
    }
    return buffers_hold();
  }

 private:
  // Stands in for an empty tensor's address, since 0 means that there is no gradient.
  static constexpr int64_t kNowhere = 16;

  struct Watched {
    PyObject* object;
    Signature signature;
    int64_t address;
  };
  struct Entry {
    PyObject *dict, *name;
    Watched tensor;
  };
  struct Param {
    Watched tensor;
    Signature grad{};
    bool trainable = false;
    std::optional<size_t> row{};
  };

  // Looked up once, which would otherwise take as long as calling them.
  struct Methods {
    Methods(py::handle tensor, py::handle storage)
        : grad(tensor.attr("grad")), requires_grad(tensor.attr("requires_grad")),
          storage(tensor.attr("untyped_storage")), offset(tensor.attr("storage_offset")),
          is_neg(tensor.attr("is_neg")), nbytes(storage.attr("nbytes")) {}
    py::object grad, requires_grad, storage, offset, is_neg, nbytes;
  } const methods;

  const dlpack::ExchangeApi* api;
  std::vector<Objects> groups;
  Items state;
  std::vector<Entry> entries;
  std::vector<Watched> buffers;
  std::vector<Param> params;
  int64_t* addresses;  // per row: the parameter's, then the gradient's

  static int64_t first_element(const dlpack::Tensor& tensor) {
    return tensor.data ? reinterpret_cast<int64_t>(tensor.data) + tensor.byte_offset : kNowhere;
  }

  Watched watch(PyObject* object) const {
    dlpack::Tensor tensor;
    if (api->describe(object, &tensor)) throw py::error_already_set();
    return {object, Signature(object, tensor), first_element(tensor)};
  }

  // Nothing if its signature is another. The full check then says what is wrong, if anything.
  std::optional<int64_t> address_of(PyObject* object, const Signature& signature) const {
    dlpack::Tensor tensor;
    if (api->describe(object, &tensor)) return PyErr_Clear(), std::nullopt;
    if (!signature.matches(object, tensor)) return std::nullopt;
    return first_element(tensor);
  }

  bool in_place(const Watched& watched) const {
    return address_of(watched.object, watched.signature) == watched.address;
  }

  static py::object owned(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static py::object call(const py::object& method, PyObject* object) {
    return owned(PyObject_Vectorcall(method.ptr(), &object, 1, nullptr));
  }

  static int64_t number(const py::object& method, PyObject* object) {
    return PyLong_AsSsize_t(call(method, object).ptr());
  }

  static py::object get(const py::object& property, PyObject* object) {
    return owned(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), object, nullptr));
  }

  bool requires_grad(PyObject* object) const {
    return get(methods.requires_grad, object).ptr() == Py_True;
  }

  // The address proves nothing: a storage that is freed and then made smaller can get it again.
  bool has_storage(PyObject* object, const Signature& signature) const {
    if (!signature.extent) return true;
    const int64_t bytes = number(methods.nbytes, call(methods.storage, object).ptr());
    const int64_t offset = number(methods.offset, object);
    uint8_t code_and_bits[2];
    std::memcpy(code_and_bits, &signature.dtype, 2);
    return (offset + signature.extent) * (code_and_bits[1] / 8) <= bytes;
  }

  bool same_groups(const py::list& now) const {
    if (now.size() != groups.size()) return false;
    for (size_t g = 0; g < groups.size(); ++g) {
      PyObject* list = PyList_GET_ITEM(now.ptr(), g);
      if (!PyList_Check(list) || size_t(PyList_GET_SIZE(list)) != groups[g].size()) return false;
      for (size_t k = 0; k < groups[g].size(); ++k) {
        if (PyList_GET_ITEM(list, k) != groups[g][k].ptr()) return false;
      }
    }
    return true;
  }

  bool same_state(PyObject* now) const {
    if (!PyDict_Check(now) || size_t(PyDict_GET_SIZE(now)) != state.size()) return false;
    Py_ssize_t position = 0;
    for (const auto& [param, dict] : state) {
      PyObject *key, *value;
      PyDict_Next(now, &position, &key, &value);
      if (key != param.ptr() || value != dict.ptr()) return false;
    }
    return std::all_of(entries.begin(), entries.end(), [&](const Entry& entry) {
      return PyDict_Check(entry.dict) &&
             PyDict_GetItemWithError(entry.dict, entry.name) == entry.tensor.object &&
             in_place(entry.tensor);
    });
  }

  bool buffers_hold() const {
    return std::all_of(buffers.begin(), buffers.end(), [&](const Watched& buffer) {
      return in_place(buffer) && has_storage(buffer.object, buffer.signature);
    });
  }

  bool tensors_hold() {
    for (const Param& param : params) {
      PyObject* object = param.tensor.object;
      // A parameter that has moved may now overlap another, which only the full check finds.
      if (!in_place(param.tensor)) return false;
      const py::object grad = get(methods.grad, object);
      if ((!grad.is_none() || requires_grad(object)) != param.trainable) return false;
      if (!param.row) continue;
      if (!has_storage(object, param.tensor.signature)) return false;
      std::optional<int64_t> at = 0;
      if (!grad.is_none()) {
        at = address_of(grad.ptr(), param.grad);
        if (!at || !has_storage(grad.ptr(), param.grad)) return false;
        if (call(methods.is_neg, grad.ptr()).ptr() == Py_True) return false;
      }
      addresses[2 * *param.row] = param.tensor.address;
      addresses[2 * *param.row + 1] = *at;
    }
    return buffers_hold();
  }
};

}  // namespace fastkl
