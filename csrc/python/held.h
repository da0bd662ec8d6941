// Python owns every array, and each native object holds on to those that it points into.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "matrix.h"

namespace nb = nanobind;

namespace playhead {

using Handle = nb::handle;
using AnyArray = nb::ndarray<nb::c_contig, nb::device::cpu>;

// Views of Python's objects, which stay alive as long as this does. None gives an empty view.
class Held {
 public:
  template <class T>
  std::span<T> span(Handle object) {
    if (object.is_none()) return {};
    const auto array = hold<T, nb::ndim<1>>(object);
    return {array.data(), array.size()};
  }

  template <class T>
  Grid<T> grid(Handle object) {
    if (object.is_none()) return {};
    const auto array = hold<T, nb::ndim<2>>(object);
    require(array.shape(0) < 1 << 30 && array.shape(1) < 1 << 30, "an array is too large");
    return {array.data(), int(array.shape(0)), int(array.shape(1))};
  }

  // Of any type and rank.
  AnyArray array(Handle object) { return hold<>(object); }

  const Matrix& matrix(Handle object);

 private:
  // Never converts: kernels would go on using a copy that Python cannot see.
  template <class... Form>
  nb::ndarray<Form..., nb::c_contig, nb::device::cpu> hold(Handle object) {
    nb::ndarray<Form..., nb::c_contig, nb::device::cpu> array;
    require(nb::try_cast(object, array, false) && array.is_valid(),
            "an array has the wrong type, rank or layout");
    objects_.push_back(nb::borrow(object));
    return array;
  }

  std::vector<nb::object> objects_;
};

struct BoundMatrix {
  Held held;
  Matrix matrix;

  BoundMatrix(Device& device, const PackedMatrix& shape, Handle storage)
      : matrix(device, shape, held.span<uint8_t>(storage)) {}
};

inline const Matrix& Held::matrix(Handle object) {
  require(nb::isinstance<BoundMatrix>(object), "a weight is not a Matrix");
  objects_.push_back(nb::borrow(object));
  return nb::cast<const BoundMatrix&>(object).matrix;
}

}  // namespace playhead
