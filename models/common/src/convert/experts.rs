//! The layouts of a layer's experts. A GGUF file has three stacks (gate, up and down), each `[experts, out, in]`. A hub
//! checkpoint has either two, with gate and up fused, or separate matrices for each expert.

use super::{Named, Values};

const PROJECTIONS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// The usual names, within a layer, of the fused stack of gate and up and of the stack of down.
pub const FUSED_EXPERTS: [&str; 2] = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];

fn stacked(layer: &str, which: &str) -> String {
    format!("{layer}.mlp.experts.{which}")
}

fn apart(layer: &str, expert: usize, which: &str) -> String {
    format!("{layer}.mlp.experts.{expert}.{which}.weight")
}

/// Rearranges a layer's experts from any layout into gate, up and down stacks. `fused` has the architecture's own names
/// for the two fused stacks.
pub fn stack(tensors: &mut Named, layer: &str, fused: Option<[&str; 2]>) {
    for [gate_up, down] in fused.into_iter().chain([FUSED_EXPERTS]) {
        if let Some(both) = tensors.remove(&format!("{layer}.{gate_up}")) {
            let width = both.shape()[1] / 2;
            tensors.insert(stacked(layer, "gate_proj"), both.part(0..width));
            tensors.insert(stacked(layer, "up_proj"), both.part(width..2 * width));
        }
        if let Some(down) = tensors.remove(&format!("{layer}.{down}")) {
            tensors.insert(stacked(layer, "down_proj"), down);
        }
    }
    for which in PROJECTIONS {
        let matrices: Vec<_> = (0..usize::MAX).map_while(|index| tensors.remove(&apart(layer, index, which))).collect();
        if !matrices.is_empty() {
            tensors.insert(stacked(layer, which), Values::stack(matrices));
        }
    }
}

/// Rearranges a layer's three stacks, if it has experts, into the `fused` two, or else into matrices for each expert.
pub fn unstack(tensors: &mut Named, layer: &str, fused: Option<[&str; 2]>) {
    let [Some(gate), Some(up), Some(down)] = PROJECTIONS.map(|which| tensors.remove(&stacked(layer, which))) else {
        return;
    };
    if let Some([gate_up_name, down_name]) = fused {
        tensors.insert(format!("{layer}.{gate_up_name}"), gate.above(up));
        tensors.insert(format!("{layer}.{down_name}"), down);
    } else {
        for (which, stack) in PROJECTIONS.into_iter().zip([gate, up, down]) {
            tensors.extend((0..stack.shape()[0]).map(|index| (apart(layer, index, which), stack.matrix(index))));
        }
    }
}
