//! Embedding lookup: one thread for each piece of the output.

use burn::backend::TensorMetadata;
use burn::tensor::DType;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::decode::{Fetched, Portion, Spot, store_row, store_width};
use super::early::await_inputs;
use super::launch::{Chunk, THREADS, addresses, buffer, client, element, empty, grid};
use super::stored::{Access, Stored, View};

/// Gathers the rows `ids` of `table`, as `[tokens, in]` in `dtype`. An id outside the table gives zeros.
pub fn launch(table: &Stored, ids: CubeTensor, dtype: DType) -> CubeTensor {
    let ids = into_contiguous(ids);
    let mut view = table.view;
    if view.access == Access::AcrossRows {
        view.access = Access::Single;
    }
    let tokens = ids.shape()[0];
    let out = empty(&ids, [tokens, view.depth], dtype);
    // SAFETY: each thread is checked against the number of tokens, and each id against the table.
    unsafe {
        embedding_early::launch_unchecked(
            &client(&ids),
            grid((tokens * view.chunks() / view.span()).div_ceil(THREADS)),
            CubeDim::new_1d(THREADS as u32),
            addresses([&table.tensor, &out]),
            view.width(1),
            store_width(view.depth),
            buffer(&table.tensor),
            buffer(&ids),
            buffer(&out),
            tokens,
            view,
            [dtype, view.declared(&table.tensor), ids.dtype].map(element),
        );
    }
    out
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn embedding_early<F: Float, W: Float, I: Int, NW: Size, NO: Size>(
    table: &[Vector<W, NW>],
    ids: &[I],
    out: &mut [Vector<F, NO>],
    tokens: usize,
    #[comptime] view: View,
    #[define(F, W, I)] _dtypes: [ElemType; 3],
) {
    await_inputs();
    let index = CUBE_POS * THREADS + UNIT_POS as usize;
    let (span, pieces) = (comptime!(view.span()), comptime!(view.chunks() / view.span()));
    let (token, piece) = (index / pieces, index % pieces);
    if token < tokens {
        let id = i64::cast_from(ids[token]);
        let known = id >= 0 && id < comptime!(view.rows as i64);
        let spot = Spot { expert: 0usize, row: select(known, id as usize, 0usize), piece };
        let mut fetched = Fetched::<W>::new(comptime!(Portion { view, rows: 1, span }));
        fetched.load::<NW>(table, &spot);
        let values = fetched.decode::<F, NW>(table, &spot, 0usize);
        #[unroll]
        for i in 0..span {
            let chunk = select(known, values[i], Chunk::<F>::zeroed());
            store_row::<F, NO>(out, token * view.depth, piece * span + i, chunk, view.depth);
        }
    }
}
