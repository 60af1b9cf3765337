//! Larger random checkpoints, made apart from this project.

use burn::tensor::DType::F32;

use crate::support::{On, data};

macro_rules! oracles {
    ($($name:ident),+) => {$(
        fn $name(on: &On) {
            for dtype in [F32, on.half()] {
                on.check_logits(&data().join("oracles").join(stringify!($name)), dtype);
            }
        }

        tests!($name on [| cpu_native cpu_composable gpu_native gpu_direct gpu_tiled gpu_composable], "needs BURN_MOE_DATA, and its device");
    )+};
}

oracles!(qwen3_moe, qwen3, qwen3_5, qwen3_5_moe, deepseek_v2_lite, deepseek_v2);

/// Files from llama.cpp's converter and quantiser, against transformers on their dequantised weights.
mod gguf {
    use burn::tensor::DType::F32;
    use burn_moe::{Model, Residency};

    use crate::support::{On, Reference, data};

    fn check(on: &On, name: &str, kind: &str) {
        let folder = data().join("oracles").join(name);
        let path = folder.join(format!("model-{kind}.gguf"));
        let reference = || Reference::in_file(&folder.join(format!("reference-{kind}.safetensors")));
        for options in [on.options(F32), on.options(F32).with_residency(Residency::Expand)] {
            on.check_model(&Model::load(&path, &options).unwrap(), reference(), &path);
        }
        on.check_auto(&path, reference());
    }

    macro_rules! files {
        ($($test:ident: $name:literal $kind:literal,)+) => {$(
            fn $test(on: &On) {
                check(on, $name, $kind);
            }

            tests!($test on [| cpu_native cpu_composable gpu_direct gpu_tiled], "needs BURN_MOE_DATA, and its device");
        )+};
    }

    files! {
        qwen3: "qwen3" "Q4_K_M",
        qwen3_moe: "qwen3_moe" "Q4_K_M",
        qwen3_moe_iq4: "qwen3_moe" "IQ4_XS",
        qwen3_moe_mxfp4: "qwen3_moe" "MXFP4_MOE",
        qwen3_5: "qwen3_5" "Q4_K_M",
        qwen3_5_merged: "qwen3_5" "Q4_K_M-merged",
        qwen3_5_moe: "qwen3_5_moe" "Q4_K_M",
        deepseek_v2_lite: "deepseek_v2_lite" "Q4_K_M",
        deepseek_v2_lite_legacy: "deepseek_v2_lite" "Q4_K_M-legacy",
        deepseek_v2: "deepseek_v2" "Q8_0",
    }
}
