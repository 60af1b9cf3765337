use burn::tensor::DType::{BF16, F32};
use burn_moe_rocm::Router;

use crate::reference::softmax;
use crate::support::{On, Random, integers, values};

fn the_top_k_are_chosen_and_weighed(on: &On) {
    for (experts, top_k, dtype, renormalize, scale) in
        [(5, 5, F32, false, 1.0), (160, 6, F32, false, 16.0), (256, 8, BF16, true, 2.5)]
    {
        let logits = Random::new(15).floats(9 * experts, 4.0, dtype);
        let router = Router::top(top_k).renormalized(renormalize).scaled(scale as f32);
        let routes = on.ops.route(on.tensor(&logits, [9, experts], dtype), router).unwrap();

        let (mut ids, mut weights) = (Vec::new(), Vec::new());
        for probabilities in logits.chunks(experts).map(softmax) {
            // A stable sort, so that of two equal logits the lower id comes first.
            let mut ranked: Vec<usize> = (0..experts).collect();
            ranked.sort_by(|&a, &b| probabilities[b].total_cmp(&probabilities[a]));
            let chosen = &ranked[..top_k];
            let total = if renormalize { chosen.iter().map(|&id| probabilities[id]).sum() } else { 1.0 };
            ids.extend(chosen.iter().map(|&id| id as i64));
            weights.extend(chosen.iter().map(|&id| probabilities[id] / total * scale));
        }
        assert_eq!(integers(routes.ids()), ids, "{experts} experts");
        on.assert_close(routes.weights(), &weights, &format!("{experts} experts"));
    }
}

fn a_winner_is_found_past_the_width_of_a_plane_or_block(on: &On) {
    for (experts, winner) in [(256, 40), (257, 256)] {
        let logits: Vec<f64> = (0..experts).map(|expert| f64::from(expert == winner)).collect();
        let routes = on.ops.route(on.tensor(&logits, [1, logits.len()], F32), Router::top(2)).unwrap();
        assert_eq!(integers(routes.ids()), [winner, 0]);
    }
}

fn nan_logits_give_distinct_ids_and_spoil_no_other_token(on: &On) {
    let sound = [0.0, 2.0, f64::NEG_INFINITY, 1.0];
    let logits = [[f64::NAN; 4], sound, [f64::NEG_INFINITY; 4]].concat();
    let routes = on.ops.route(on.tensor(&logits, [3, 4], F32), Router::top(2)).unwrap();
    assert_eq!(integers(routes.ids()), [0, 1, 1, 3, 0, 1]);
    assert!(values(routes.weights())[..2].iter().all(|weight| weight.is_nan()));
    on.assert_close(routes.weights().narrow(0, 1, 1), &[softmax(&sound)[1], softmax(&sound)[3]], "the sound token");
}

fn only_the_groups_with_the_best_single_experts_are_chosen_from(on: &On) {
    // Of eight groups of 20, the sixth has the best sum of two, but only the fourth best expert.
    let mut logits = vec![0.0; 160];
    for (expert, logit) in [(159, 9.0), (39, 8.0), (40, 7.0), (100, 6.9), (101, 6.8), (21, 1.0), (141, 0.5)] {
        logits[expert] = logit;
    }
    let routes = on.ops.route(on.tensor(&logits, [1, 160], F32), Router::top(6).grouped(8, 3)).unwrap();
    let chosen = [159, 39, 40, 21, 141, 20];
    assert_eq!(integers(routes.ids()), chosen);
    on.assert_close(routes.weights(), &chosen.map(|expert| softmax(&logits)[expert as usize]), "grouped");
}

/// DeepSeek-V3's router, as its paper defines it.
fn a_sigmoid_router_chooses_with_its_bias_and_weighs_without(on: &On) {
    let mut random = Random::new(16);
    let (logits, bias) = (random.floats(7 * 96, 3.0, F32), random.floats(96, 0.3, F32));
    let router = Router::top(5).sigmoid().grouped(8, 3).renormalized(true).scaled(2.5);
    let (input, biases) = (on.tensor(&logits, [7, 96], F32), on.tensor(&bias, [96], F32));
    let routes = on.ops.biased_route(input.clone(), biases.clone(), router).unwrap();

    let best = |among: Vec<usize>, count: usize, score: &dyn Fn(usize) -> f64| {
        let mut ranked = among;
        ranked.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
        ranked[..count].to_vec()
    };
    let (mut ids, mut weights) = (Vec::new(), Vec::new());
    for logits in logits.chunks(96) {
        let plain = |expert: usize| 1.0 / (1.0 + (-logits[expert]).exp());
        let biased = |expert: usize| plain(expert) + bias[expert];
        let members = |group: usize| 12 * group..12 * group + 12;
        let groups = best((0..8).collect(), 3, &|group| {
            best(members(group).collect(), 2, &biased).into_iter().map(biased).sum()
        });
        let chosen = best(groups.into_iter().flat_map(members).collect(), 5, &biased);
        let total: f64 = chosen.iter().copied().map(plain).sum();
        ids.extend(chosen.iter().map(|&id| id as i64));
        weights.extend(chosen.iter().map(|&id| 2.5 * plain(id) / total));
    }
    assert_eq!(integers(routes.ids()), ids);
    on.assert_close(routes.weights(), &weights, "sigmoid");
    let refusal = on.ops.biased_route(input, biases, Router::top(5)).unwrap_err().to_string();
    assert!(refusal.contains("only a sigmoid router"), "{refusal}");
}

fn no_tokens_give_no_routes(on: &On) {
    assert_eq!(on.ops.route(on.tensor(&[], [0, 4], F32), Router::top(2)).unwrap().ids().dims(), [0, 2]);
}

tests!(unscheduled for
    the_top_k_are_chosen_and_weighed,
    a_winner_is_found_past_the_width_of_a_plane_or_block,
    nan_logits_give_distinct_ids_and_spoil_no_other_token,
    only_the_groups_with_the_best_single_experts_are_chosen_from,
    a_sigmoid_router_chooses_with_its_bias_and_weighs_without,
    no_tokens_give_no_routes,
);

fn argmax_takes_the_first_largest_and_marks_what_is_not_finite(on: &On) {
    for (width, dtype) in [(20_000, BF16), (77, F32)] {
        let mut logits = Random::new(52).floats(5 * width, 1.0, dtype);
        logits[4 * width..].fill(f64::NEG_INFINITY);
        let marks = [
            (0, width - 1, 2.0),
            (1, 70, 2.0),
            (1, 41, 2.0),
            (1, 0, f64::NEG_INFINITY),
            (2, 9, f64::NAN),
            (3, 9, f64::INFINITY),
        ];
        for (row, column, value) in marks {
            logits[row * width + column] = value;
        }
        let found = integers(on.ops.argmax(on.tensor(&logits, [5, width], dtype)).unwrap());
        assert_eq!(found, [width as i64 - 1, 41, -1, -1, -1]);
    }
}

tests!(unscheduled for argmax_takes_the_first_largest_and_marks_what_is_not_finite);
