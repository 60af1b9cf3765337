use burn::tensor::activation::softmax;
use burn::tensor::{DType, Int, Tensor};

use crate::Router;

pub fn route(logits: Tensor<2>, router: Router) -> (Tensor<2, Int>, Tensor<2>) {
    let logits = logits.cast(DType::F32);
    let shape @ [_, experts] = logits.dims();
    let columns =
        Tensor::<1, Int>::arange(0..experts as i64, (&logits.device(), DType::I32)).unsqueeze::<2>().expand(shape);

    // NaN comes last among the candidates, and minus infinity marks what is already taken.
    let mut scores = logits.clone().detach().mask_fill(logits.clone().is_nan(), f32::MIN).clamp_min(f32::MIN);
    let [groups, kept] = router.groups;
    if groups > 1 {
        // The best group left is the group of the best expert left.
        let size = (experts / groups) as i64;
        let mut left = scores.clone();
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

    let weights = softmax(logits, 1).gather(1, ids.clone());
    let weights = if router.renormalize { weights.clone() / weights.sum_dim(1) } else { weights };
    (ids, weights * router.scale)
}
