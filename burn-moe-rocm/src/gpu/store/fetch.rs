//! Copying experts from pinned host memory into their slots, by a kernel, so that a captured graph can do it.

use cubecl::prelude::*;

use super::assign::Pair;
use crate::gpu::intrinsics::Dialect;
use crate::gpu::launch::THREADS;
use crate::store::slots::{Extent, VECTOR};

type Quad = Vector<u32, Const<4>>;

/// Loads that a thread has in flight. A *block* is what a workgroup moves with them.
const IN_FLIGHT: usize = 4;
const BLOCK: usize = IN_FLIGHT * THREADS;

/// What the kernel is compiled for. All sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub extents: Vec<Extent>,
    pub first_slot: usize,
    pub stride: usize,
    pub dialect: Dialect,
}

impl Shape {
    /// The blocks of an expert's first `extents` extents.
    fn blocks(&self, extents: usize) -> usize {
        self.extents[..extents].iter().map(|extent| (extent.length / VECTOR).div_ceil(BLOCK)).sum()
    }
}

/// Makes the `moves` that `assign_slots` listed. `stacks` has the address of each of the layer's stacks.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn fetch_experts(moves: &[Pair], pool: &mut [Quad], stacks: Sequence<u64>, #[comptime] shape: Shape) {
    let blocks = comptime!(shape.blocks(shape.extents.len()));
    let count = moves[0].extract(0usize) as usize;
    for index in range_stepped(CUBE_POS, count * blocks, CUBE_COUNT) {
        let (entry, block) = (moves[1 + index / blocks], index % blocks);
        let slot =
            comptime!(shape.first_slot / VECTOR) + entry.extract(0usize) as usize * comptime!(shape.stride / VECTOR);
        #[unroll]
        for nth in 0..comptime!(shape.extents.len()) {
            let extent = comptime!(shape.extents[nth]);
            if block >= comptime!(shape.blocks(nth)) && block < comptime!(shape.blocks(nth + 1)) {
                let source = *stacks.index(comptime!(extent.stack))
                    + comptime!(extent.from as u64)
                    + entry.extract(1usize) as u64 * comptime!(extent.length as u64);
                let first = (block - comptime!(shape.blocks(nth))) * BLOCK + UNIT_POS as usize;
                let vectors = comptime!(extent.length / VECTOR);
                let mut loaded = Array::<Quad>::new(IN_FLIGHT);
                #[unroll]
                for i in 0..IN_FLIGHT {
                    let offset = min(first + i * THREADS, vectors - 1) as u64 * comptime!(VECTOR as u64);
                    loaded[i] = load(source + offset, comptime!(shape.dialect));
                }
                #[unroll]
                for i in 0..IN_FLIGHT {
                    if first + i * THREADS < vectors {
                        pool[slot + comptime!(extent.to / VECTOR) + first + i * THREADS] = loaded[i];
                    }
                }
            }
        }
    }
}

/// The 128 bits at an address that is in none of the kernel's buffers.
#[cube]
#[allow(unused_assignments, reason = "the assembly writes them")]
fn load(address: u64, #[comptime] dialect: Dialect) -> Quad {
    let mut quad = Quad::new(0u32);
    if comptime!(dialect == Dialect::Amd) {
        quad = global_load(address, quad);
    } else {
        gpu_asm!("ld.global.nc.v4.u32 {}, [{}];", out(_) quad, in(_) address);
    }
    quad
}

/// `like` only gives the result's type.
#[cube]
#[allow(unused_variables, reason = "only the expansion has a body")]
fn global_load(address: u64, like: Quad) -> Quad {
    intrinsic!(|scope| {
        let address = address.read_value(scope);
        load_from_address::register(scope, [address, address, like.read_value(scope)]).into()
    })
}

crate::gpu::lowering::amd_op!(load_from_address, "moe.load", |ctx, rewriter, [address, ..], result_type| {
    const GLOBAL_ADDRESS_SPACE: u32 = 1;
    let pointer_type = LlvmPointerType::get(ctx, GLOBAL_ADDRESS_SPACE).into();
    let cast = llvm::IntToPtrOp::new(ctx, address, pointer_type);
    let pointer = insert(ctx, rewriter, &cast);
    let load = llvm::LoadOp::new(ctx, pointer, result_type);
    load.set_alignment(ctx, 16);
    insert(ctx, rewriter, &load)
});
