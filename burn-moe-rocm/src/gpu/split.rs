//! Cuts every head in two: `[tokens, heads·(first + second)]` becomes `[tokens, heads, first]` and
//! `[tokens, heads, second]`. Where both are aligned they are views, and nothing is launched.

use burn::backend::TensorMetadata;
use burn_cubecl::kernel::{into_contiguous, slice};
use burn_cubecl::ops::reshape;
use burn_cubecl::tensor::CubeTensor;
use cubecl::zspace::metadata::Metadata;

use super::hardware::is_vulkan;
use super::launch::CHUNK;

pub fn split_heads(x: CubeTensor, [first, second]: [usize; 2], flat: bool) -> (CubeTensor, CubeTensor) {
    let x = into_contiguous(x);
    let [tokens, width] = x.shape().dims();
    let (head, heads) = (first + second, width / (first + second));
    let view = |start: usize, length: usize| {
        let mut view = x.clone();
        *view.meta = Metadata::new([tokens, heads, length], [width, head, 1]);
        view.handle = view.handle.offset_start((start * x.dtype.size()) as u64);
        view
    };
    // Vulkan binds a buffer only at coarser offsets.
    if (first | second).is_multiple_of(CHUNK) && !is_vulkan(&x) {
        let mut left = view(0, first);
        if flat {
            *left.meta = Metadata::new([tokens * heads, first], [head, 1]);
        }
        return (left, view(first, second));
    }
    let [left, right] = [0..first, first..head].map(|part| slice(view(0, head), &[0..tokens, 0..heads, part]));
    (if flat { reshape(left, [tokens * heads, first].into()) } else { left }, right)
}

/// A tensor whose rows along the last axis are evenly spaced, and the elements from one to the next. Views that
/// [`split_heads`] has made stay as they are.
pub fn spaced_rows(x: CubeTensor) -> (CubeTensor, usize) {
    let (shape, strides) = (x.shape(), x.meta.strides());
    let last = shape.num_dims() - 1;
    let mut axes = (0..last).rev().filter(|&axis| shape[axis] > 1).peekable();
    let pitch = axes.peek().map_or(shape[last], |&axis| strides[axis]);
    let even = axes.try_fold(pitch, |step, axis| (strides[axis] == step).then(|| step * shape[axis])).is_some();
    if even && strides[last] == 1 && (pitch == shape[last] || pitch > shape[last] && pitch.is_multiple_of(CHUNK)) {
        return (x, pitch);
    }
    (into_contiguous(x), shape[last])
}
