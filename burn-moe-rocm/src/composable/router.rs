use burn::tensor::activation::softmax;
use burn::tensor::{DType, Int, Tensor};

use super::sigmoid;
use crate::Router;

pub fn route(logits: Tensor<2>, bias: Option<Tensor<1>>, router: Router) -> (Tensor<2, Int>, Tensor<2>) {
    let logits = logits.cast(DType::F32);
    let shape @ [_, experts] = logits.dims();
    let columns =
        Tensor::<1, Int>::arange(0..experts as i64, (&logits.device(), DType::I32)).unsqueeze::<2>().expand(shape);

    let scores = if router.sigmoid { sigmoid(logits.clone()) } else { logits.clone() };
    let scores = bias.into_iter().fold(scores, |scores, bias| scores + bias.unsqueeze()).detach();
    // NaN comes last among the candidates, and minus infinity marks what is already taken.
    let mut scores = scores.clone().mask_fill(scores.is_nan(), f32::MIN).clamp_min(f32::MIN);
    let [groups, kept] = router.groups;
    if groups > 1 {
        // The best group left is the group of the best expert left.
        let size = (experts / groups) as i64;
        let mut left = scores.clone();
        if router.sigmoid && size > 1 {
            let grouped = [shape[0], groups, size as usize];
            left = left.reshape(grouped).topk(2, 2).sum_dim(2).clamp_min(f32::MIN).expand(grouped).reshape(shape);
        }
        for _ in 0..kept {
            let group = left.clone().argmax(1).cast(DType::I32).div_scalar(size).expand(shape);
            left = left.mask_fill(columns.clone().div_scalar(size).equal(group), f32::NEG_INFINITY);
        }
        scores = scores.mask_fill(left.greater_elem(f32::NEG_INFINITY), f32::NEG_INFINITY);
    }
    let mut chosen = Vec::new();
    for _ in 0..router.top_k {
        let best = scores.clone().argmax(1).cast(DType::I32);
        scores = scores.mask_fill(columns.clone().equal(best.clone().expand(shape)), f32::NEG_INFINITY);
        chosen.push(best);
    }
    let ids = Tensor::cat(chosen, 1);

    (ids.clone(), route_weights(logits, ids, router))
}

/// The weights of routes that have been chosen, through which gradients reach the logits.
pub fn route_weights(logits: Tensor<2>, ids: Tensor<2, Int>, router: Router) -> Tensor<2> {
    let logits = logits.cast(DType::F32);
    let weights = if router.sigmoid { sigmoid(logits) } else { softmax(logits, 1) }.gather(1, ids);
    let weights = if router.renormalize { weights.clone() / (weights.sum_dim(1) + router.floor()) } else { weights };
    weights * router.scale
}
