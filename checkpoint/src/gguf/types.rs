//! GGML's tensor types.

use crate::Element;

/// The GGML types that can be read: id, name, elements in a block and bytes in a block.
const READABLE: [(u32, &str, usize, usize); 24] = [
    (0, "F32", 1, 4),
    (1, "F16", 1, 2),
    (2, "Q4_0", 32, 18),
    (3, "Q4_1", 32, 20),
    (6, "Q5_0", 32, 22),
    (7, "Q5_1", 32, 24),
    (8, "Q8_0", 32, 34),
    (10, "Q2_K", 256, 84),
    (11, "Q3_K", 256, 110),
    (12, "Q4_K", 256, 144),
    (13, "Q5_K", 256, 176),
    (14, "Q6_K", 256, 210),
    (16, "IQ2_XXS", 256, 66),
    (17, "IQ2_XS", 256, 74),
    (18, "IQ3_XXS", 256, 98),
    (19, "IQ1_S", 256, 50),
    (20, "IQ4_NL", 32, 18),
    (21, "IQ3_S", 256, 110),
    (22, "IQ2_S", 256, 82),
    (23, "IQ4_XS", 256, 136),
    (29, "IQ1_M", 256, 56),
    (30, "BF16", 1, 2),
    (39, "MXFP4", 32, 17),
    (40, "NVFP4", 64, 36),
];

/// The element type for a GGML type id and, if it can be read, `[elements, bytes]` of one block.
pub fn describe(id: u32) -> (Element, Option<[usize; 2]>) {
    let Some(&(_, name, elements, bytes)) = READABLE.iter().find(|entry| entry.0 == id) else {
        return (Element::Other(unreadable_name(id)), None);
    };
    let element = match id {
        0 => Element::F32,
        1 => Element::F16,
        30 => Element::Bf16,
        _ => Element::Blocks(name),
    };
    (element, Some([elements, bytes]))
}

/// The GGML type id of `element`, and `[elements, bytes]` of one block.
#[cfg(feature = "gguf")]
pub fn identify(element: &Element) -> Option<(u32, [usize; 2])> {
    let name = element.to_string();
    READABLE.iter().find(|entry| entry.1 == name).map(|&(id, _, elements, bytes)| (id, [elements, bytes]))
}

fn unreadable_name(id: u32) -> String {
    let name = match id {
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        34 => "TQ1_0",
        35 => "TQ2_0",
        41 => "Q1_0",
        42 => "Q2_0",
        43 => "F8_E4M3",
        _ => return format!("type {id}"),
    };
    name.to_owned()
}
