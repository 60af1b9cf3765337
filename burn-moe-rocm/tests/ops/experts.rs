//! Grouped products and whole expert layers.

use burn::tensor::DType::{self, BF16, F16, F32};
use burn::tensor::Tensor;
use burn_moe_rocm::Experts;

use crate::reference::{self, Call, Layer};
use crate::support::{DTYPES, On, Random, values};

/// Runs `call` on the device.
pub fn run(on: &On, experts: &Experts, hidden: usize, call: Call) -> Tensor<2> {
    let tokens = call.x.len() / hidden;
    let routes = on.routes(call.ids, call.weights, call.ids.len() / tokens);
    let routes = if call.on_input { routes.weighted_on_input() } else { routes };
    on.ops.experts(on.tensor(call.x, [tokens, hidden], call.dtype), experts, &routes).unwrap()
}

#[track_caller]
fn check(on: &On, layer: &Layer, stored: DType, call: Call) {
    let found = run(on, &on.experts(layer, [stored, call.dtype]), layer.shape[2], call);
    let case = format!("{:?}, {} routes, {stored:?} as {:?}", layer.shape, call.ids.len(), call.dtype);
    on.assert_close(found, &layer.forward(call), &case);
}

#[track_caller]
pub fn check_random(
    on: &On,
    shape: [usize; 3],
    [tokens, top_k]: [usize; 2],
    [stored, dtype]: [DType; 2],
    on_input: bool,
) {
    let mut random = Random::new(5);
    let (layer, x) = (random.layer(shape, stored), random.floats(tokens * shape[2], 1.0, dtype));
    let (ids, weights) = (random.below(tokens * top_k, shape[0]), random.floats(tokens * top_k, 1.0, F32));
    check(on, &layer, stored, Call { on_input, ..Call::new(&x, &ids, &weights, dtype) });
}

/// Four experts, 16 wide inside and 24 outside: the layer of the small cases.
const SMALL: [usize; 3] = [4, 16, 24];

fn check_routes(on: &On, ids: &[i64], weights: &[f64], top_k: usize) {
    let mut random = Random::new(6);
    let (layer, x) = (random.layer(SMALL, BF16), random.floats(ids.len() / top_k * 24, 1.0, BF16));
    check(on, &layer, BF16, Call::new(&x, ids, weights, BF16));
}

fn a_layer_matches_its_definition_in_every_dtype(on: &On) {
    for dtype in DTYPES {
        check_random(on, [5, 72, 136], [7, 3], [dtype, dtype], false);
    }
}

fn every_tile_height_matches(on: &On) {
    for tokens in [12, 36, 80, 300] {
        check_random(on, SMALL, [tokens, 2], [BF16, BF16], false);
    }
    // Depths that are whole slices, more of them than there are stages and fewer.
    check_random(on, [2, 128, 512], [3, 2], [BF16, BF16], false);
    check_random(on, [2, 64, 256], [135, 2], [F16, F16], false);
    // Wide enough for warpgroups, of which the busier expert's last tile leaves one idle.
    check_random(on, [2, 256, 512], [135, 2], [BF16, BF16], false);
}

fn more_slots_than_planes_and_more_experts_than_threads_match(on: &On) {
    check_random(on, [300, 8, 8], [9, 11], [F32, F32], false);
}

fn the_weight_on_input_is_applied_once_for_every_encoding(on: &On) {
    for stored in DTYPES {
        check_random(on, SMALL, [6, 2], [stored, F32], true);
    }
    check_random(on, SMALL, [6, 2], [BF16, BF16], true);
}

fn odd_widths_lose_no_tail(on: &On) {
    for shape in [[2, 1, 255], [2, 257, 1], [2, 255, 511]] {
        check_random(on, shape, [2, 2], [BF16, BF16], false);
    }
}

fn no_tokens_give_nothing_and_no_depth_gives_zeros(on: &On) {
    let experts = on.experts(&Random::new(7).layer(SMALL, F32), [F32, F32]);
    let found = on.ops.experts(on.tensor(&[], [0, 24], F32), &experts, &on.routes(&[], &[], 2));
    assert_eq!(found.unwrap().dims(), [0, 24]);
    let experts = on.experts(&Layer { shape: [4, 0, 3], gate: vec![], up: vec![], down: vec![] }, [F32, F32]);
    assert_eq!(values(run(on, &experts, 3, Call::new(&[1.0; 3], &[0, 1], &[1.0; 2], F32))), [0.0; 3]);
}

fn a_repeated_id_counts_twice(on: &On) {
    check_routes(on, &[1, 1], &[0.75, 0.5], 2);
}

fn a_bad_id_contributes_zero_whatever_its_weight(on: &On) {
    let ids = [-1, 0, 4, 0, i32::MAX.into(), i32::MIN.into()];
    check_routes(on, &ids, &[1.0, 0.5, f64::NAN, 0.5, f64::INFINITY, 1.0], 2);
}

fn empty_experts_leave_nothing_unwritten(on: &On) {
    // What is freed here is what the op is given next.
    let sizes = (3..16).flat_map(|power| [1usize << power; 4]);
    let poison: Vec<_> = sizes.map(|size| on.tensor(&vec![f64::NAN; size], [size], BF16)).collect();
    on.device.sync().unwrap();
    drop(poison);
    check_routes(on, &[1, -1], &[1.0, 1.0], 2);
}

fn more_routes_than_a_grid_has_rows(on: &On) {
    check_random(on, [7, 1, 1], [40_000, 6], [F32, F32], false);
}

fn the_route_weight_comes_before_f16_overflows(on: &On) {
    // g = 20, whose SiLU rounds to 20; u = 5; and the down projection is 100 · 1000.
    let layer = Layer { shape: [1, 1, 1], gate: vec![20.0], up: vec![5.0], down: vec![1000.0] };
    let found = run(on, &on.experts(&layer, [F16, F16]), 1, Call::new(&[1.0], &[0], &[0.1], F16));
    assert_eq!(values(found), [10_000.0]);
}

fn large_f32_activations_are_never_narrowed(on: &On) {
    let mut layer = Random::new(8).layer(SMALL, F16);
    for value in layer.gate.iter_mut().chain(&mut layer.up) {
        *value = reference::round(*value / 256.0, F16);
    }
    // Either side of the choice of schedule, and of each tile height.
    for tokens in [2, 3, 26, 27, 52, 53] {
        let ids = Random::new(9).below(2 * tokens, 4);
        check(on, &layer, F16, Call::new(&vec![70_000.0; tokens * 24], &ids, &vec![0.5; 2 * tokens], F32));
    }
}

fn two_halves_with_their_maps_add_up_to_the_whole(on: &On) {
    let mut random = Random::new(10);
    let (layer, x) = (random.layer(SMALL, F32), random.floats(6 * 24, 1.0, F32));
    let (mut ids, weights) = (random.below(12, 4), random.floats(12, 1.0, F32));
    (ids[0], ids[5]) = (-1, 4);
    let half = |held: [usize; 2]| {
        let pick = |stack: &[f64]| held.map(|expert| stack.chunks(16 * 24).nth(expert).unwrap()).concat();
        let local = Layer { shape: [2, 16, 24], gate: pick(&layer.gate), up: pick(&layer.up), down: pick(&layer.down) };
        let map =
            [0, 1, 2, 3].map(|global| held.iter().position(|&expert| expert == global).map_or(-1, |at| at as i64));
        let routes = on.routes(&ids, &weights, 2).localized(on.ids(&map, [4], DType::I64)).unwrap();
        on.ops.experts(on.tensor(&x, [6, 24], F32), &on.experts(&local, [F32, F32]), &routes).unwrap()
    };
    on.assert_close(half([3, 0]) + half([1, 2]), &layer.forward(Call::new(&x, &ids, &weights, F32)), "halves");
}

fn a_grouped_product_has_a_row_for_each_route(on: &On) {
    let mut random = Random::new(11);
    let (stack, x) = (random.floats(3 * 20 * 24, 1.0, BF16), random.floats(3 * 24, 1.0, BF16));
    let ids = [2, 0, 3, 1, (1 << 32) + 1, 1];
    let weight = on.stack(&stack, [3, 20, 24], [BF16, BF16]);
    let found = on.ops.grouped_gemm(on.tensor(&x, [3, 24], BF16), &weight, on.ids(&ids, [3, 2], DType::I64)).unwrap();
    assert_eq!(found.dims(), [3, 2, 20]);
    let row = |(route, &id): (usize, &i64)| match stack.chunks(20 * 24).nth(id as usize) {
        Some(matrix) => reference::linear(&x[route / 2 * 24..][..24], matrix, 24, BF16),
        None => vec![0.0; 20],
    };
    on.assert_close(found, &ids.iter().enumerate().flat_map(row).collect::<Vec<_>>(), "grouped product");
}

tests!(everywhere for
    a_layer_matches_its_definition_in_every_dtype,
    every_tile_height_matches,
    more_slots_than_planes_and_more_experts_than_threads_match,
    the_weight_on_input_is_applied_once_for_every_encoding,
    odd_widths_lose_no_tail,
    no_tokens_give_nothing_and_no_depth_gives_zeros,
    a_repeated_id_counts_twice,
    a_bad_id_contributes_zero_whatever_its_weight,
    empty_experts_leave_nothing_unwritten,
    more_routes_than_a_grid_has_rows,
    the_route_weight_comes_before_f16_overflows,
    large_f32_activations_are_never_narrowed,
    two_halves_with_their_maps_add_up_to_the_whole,
    a_grouped_product_has_a_row_for_each_route,
);
