//! What AMD code objects may cost at the sizes of real models, read from the interpreter's report.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use burn::module::{Param, ParamId};
use burn::tensor::DType::{self, BF16, F16, F32};
use burn::tensor::Tensor;
use burn_moe_rocm::{
    Cache, CacheType, DeltaNetWeights, Draw, Draws, Encoding, ExpertCache, Experts, KeySharing, Layout, PreNorm,
    Rotary, Router, SlotPlan, SparseBlock, Weight,
};
use serde::Deserialize;

use crate::samples::{encodings, layers};
use crate::support::{On, prompt};

/// Experts, chosen experts, their width and the hidden width: Qwen3.5-35B-A3B, Qwen3-30B-A3B,
/// DeepSeek-V2-Lite and Granite.
const LAYERS: [[usize; 4]; 4] = [[256, 8, 512, 2048], [128, 8, 768, 2048], [64, 6, 1408, 2048], [32, 8, 512, 1024]];

#[derive(Debug, Deserialize)]
struct Launch {
    kernel: String,
    target: String,
    workgroup: [usize; 3],
    wave_size: usize,
    shared_bytes: usize,
    vgprs: usize,
    vgpr_spills: usize,
    sgpr_spills: usize,
    scratch_bytes: usize,
    matrix_in_code: Vec<String>,
    instructions: BTreeMap<String, usize>,
    buffers: Vec<Buffer>,
}

#[derive(Debug, Deserialize)]
struct Buffer {
    loaded: BTreeMap<String, usize>,
    scalar_loaded: usize,
}

fn report() -> Vec<Launch> {
    let path = std::env::var_os("AMD_INTERPRETER_REPORT").expect("AMD_INTERPRETER_REPORT must be set");
    std::fs::read_to_string(path).unwrap_or_default().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn launches_of<T>(on: &On, work: impl FnOnce() -> T) -> Vec<Launch> {
    on.device.sync().unwrap();
    let (before, _results) = (report().len(), work());
    on.device.sync().unwrap();
    report().split_off(before)
}

/// The values do not matter to a budget, and memory that nothing writes costs the interpreter nothing.
fn unwritten<const D: usize>(on: &On, shape: [usize; D], dtype: DType) -> Tensor<D> {
    Tensor::empty(shape, (&on.device, dtype))
}

fn packed(on: &On, encoding: Encoding, shape: [usize; 3]) -> Weight {
    let words = Tensor::empty([encoding.bytes(shape).unwrap() as usize / 4], (&on.device, DType::I32));
    Weight::packed(Param::initialized(ParamId::new(), words), encoding, shape, BF16)
}

fn expert_layer(
    on: &On,
    sizes @ [experts, _, width, hidden]: [usize; 4],
    tokens: usize,
    [stored, dtype]: [DType; 2],
) -> Tensor<2> {
    let stack = |shape| Weight::stack(Param::from_tensor(unwritten(on, shape, stored)), dtype);
    run(on, &Experts::fused(stack([experts, 2 * width, hidden]), stack([experts, hidden, width])), sizes, tokens, dtype)
}

fn packed_layer(
    on: &On,
    sizes @ [experts, _, width, hidden]: [usize; 4],
    tokens: usize,
    [gate, up, down]: [Encoding; 3],
) -> Tensor<2> {
    let [gate, up] = [gate, up].map(|encoding| packed(on, encoding, [experts, width, hidden]));
    run(on, &Experts::new(gate, up, packed(on, down, [experts, hidden, width])), sizes, tokens, BF16)
}

/// One layer of a cache for eight, whose slots are as many as a pool has at most.
fn cached_layer(on: &On, tokens: usize) -> Tensor<2> {
    let sizes @ [experts, _, width, hidden] = [512, 10, 32, 32];
    let stack = |shape| Weight::stack(Param::from_tensor(unwritten(&On::cpu_native(), shape, BF16)), BF16);
    let layer = Experts::fused(stack([experts, 2 * width, hidden]), stack([experts, hidden, width]));
    let plan = SlotPlan::new(&vec![layer.forms().unwrap(); 8], u64::MAX, u64::MAX).unwrap();
    run(on, &layer.cached(&ExpertCache::new(plan, &on.device).unwrap(), 0), sizes, tokens, BF16)
}

fn run(on: &On, layer: &Experts, [experts, top_k, _, hidden]: [usize; 4], tokens: usize, dtype: DType) -> Tensor<2> {
    let ids: Vec<i64> = (0..(tokens * top_k) as i64).map(|route| route % experts as i64).collect();
    on.ops
        .experts(unwritten(on, [tokens, hidden], dtype), layer, &on.routes(&ids, &vec![1.0; ids.len()], top_k))
        .unwrap()
}

/// The backward pass of Qwen3.5's experts: through plain stacks that are trained, or else through Q4_K.
fn backward_pass(on: &On, stored: Option<DType>, dtype: DType) -> burn::tensor::Gradients {
    let [experts, top_k, width, hidden] = LAYERS[0];
    let stack = |shape| match stored {
        Some(stored) => Weight::stack(Param::from_tensor(unwritten(on, shape, stored).autodiff()), dtype),
        None => packed(on, Encoding::Q4K, shape),
    };
    let layer = Experts::fused(stack([experts, 2 * width, hidden]), stack([experts, hidden, width]));
    let routes = on.routes(&vec![0; 2048 * top_k], &vec![1.0; 2048 * top_k], top_k);
    on.ops.experts(unwritten(on, [2048, hidden], dtype).autodiff().require_grad(), &layer, &routes).unwrap().backward()
}

fn dense_layers(on: &On, tokens: usize, [stored, dtype]: [DType; 2]) -> Vec<Tensor<2>> {
    let dense = |shape| Weight::dense(Param::from_tensor(unwritten(on, shape, stored)), Layout::OutIn, dtype);
    let (x, table) = (unwritten(on, [tokens, 2048], dtype), dense([151_936, 2048]));
    vec![
        on.ops.mlp(x.clone(), &Experts::new(dense([10944, 2048]), dense([10944, 2048]), dense([2048, 10944]))).unwrap(),
        on.ops.linear(x, &table).unwrap(),
        on.ops.embedding(on.ids(&vec![0; tokens], [tokens], DType::I32), &table).unwrap(),
    ]
}

/// Qwen3.5's projections and sparse block in Q4_K, each after its norm.
fn normed_layers(on: &On, tokens: usize) -> Vec<Tensor<2>> {
    let (ops, x) = (on.ops.relaxed(), unwritten(on, [tokens, 2048], BF16));
    let norm = PreNorm::new(x.clone(), unwritten(on, [2048], F32), 1e-6).after(x, 1.0);
    let [qkv, z, a] = [8192, 4096, 32].map(|out| packed(on, Encoding::Q4K, [1, out, 2048]));
    let [routed, shared] = [256, 1].map(|count| {
        let [gate, up, down] =
            [[512, 2048], [512, 2048], [2048, 512]].map(|[out, depth]| packed(on, Encoding::Q4K, [count, out, depth]));
        Experts::new(gate, up, down)
    });
    let scorer = Weight::dense(Param::from_tensor(unwritten(on, [256, 2048], BF16)), Layout::OutIn, BF16);
    let block = SparseBlock::new(&scorer, Router::top(8).renormalized(true), &routed).with_shared(&shared, None);
    vec![ops.normed_linears(norm.clone(), [&qkv, &z, &a]).unwrap().0, ops.normed_sparse_block(norm, block).unwrap().1]
}

fn other_ops(on: &On, tokens: usize, dtype: DType) -> Vec<Tensor<2>> {
    let mut results = Vec::new();
    for [experts, top_k, _, hidden] in LAYERS {
        let (x, gain) = (unwritten(on, [tokens, hidden], dtype), unwritten(on, [hidden], F32));
        results.push(on.ops.add_rms_norm(x.clone(), x, 1.0, gain, 1e-6).unwrap().1);
        results.push(on.ops.route(unwritten(on, [tokens, experts], dtype), Router::top(top_k)).unwrap().weights());
    }
    results.push(on.ops.argmax(unwritten(on, [tokens, 248_320], dtype)).unwrap().float().unsqueeze());
    let mut draw = Draw::default();
    draw.temperature = 1.0;
    let sampled = on.ops.sample(unwritten(on, [1, 248_320], dtype), &mut Draws::new(&[draw], 1, &on.device));
    results.push(sampled.unwrap().float().unsqueeze());
    let places = on.places(&prompt(0, 0..tokens));
    let own = CacheType::Float(dtype);
    let cases =
        [([16, 8, 64, 32], own), ([32, 4, 128, 64], own), ([16, 2, 256, 32], own), ([16, 2, 256, 32], CacheType::Q8_0)];
    for ([heads, kv_heads, width, pairs], held_as) in cases {
        let qkv = [heads, kv_heads, kv_heads].map(|heads| unwritten(on, [tokens, heads, width], dtype));
        let mut cache = Cache::of_type([1, 2 * kv_heads, 8192, width], held_as, &on.device);
        let rotary = Rotary::new(&vec![1.0; pairs], 1.0, 8192, &on.device);
        results.push(on.ops.attention(qkv, &mut cache, &places, &rotary, 1.0).unwrap().flatten(1, 2));
    }
    // DeepSeek-V2's routing and latent attention.
    results.push(on.ops.route(unwritten(on, [tokens, 160], dtype), Router::top(6).grouped(8, 3)).unwrap().weights());
    let [q, key] =
        [16, 1].map(|heads| on.ops.split_heads(unwritten(on, [tokens, heads * 576], dtype), [512, 64]).unwrap());
    let (mut cache, rotary) =
        (Cache::new([1, 1, 8192, 576], dtype, &on.device), Rotary::new(&[1.0; 32], 1.0, 8192, &on.device));
    let norm = (unwritten(on, [512], F32), 1e-6);
    let mixed = on.ops.normed_latent_attention([q, key], norm, &mut cache, &places, &rotary, 1.0);
    results.push(mixed.unwrap().flatten(1, 2));
    // Qwen3.5's DeltaNet, on a copied state.
    let (mut window, memory) =
        (Cache::new([1, 1, 3, 8192], dtype, &on.device), Cache::new([1, 32, 128, 128], F32, &on.device));
    let qkv =
        on.ops.causal_conv(unwritten(on, [tokens, 8192], dtype), unwritten(on, [4, 8192], F32), &mut window, &places);
    let (gates, rates) =
        ([(); 2].map(|()| unwritten(on, [tokens, 32], dtype)), [(); 2].map(|()| unwritten(on, [32], F32)));
    for ops in [on.ops, on.ops.relaxed()] {
        let (qkv, memory) = (qkv.clone().unwrap(), &mut memory.clone());
        results.push(ops.delta_rule(qkv, gates.clone(), rates.clone(), KeySharing::Cycled, memory, &places).unwrap());
    }
    let ([a, b], [rate, bias]) = (gates, rates);
    let (taps, gain) = (unwritten(on, [4, 8192], F32), unwritten(on, [128], F32));
    let weights = DeltaNetWeights { taps, rate, bias, gain, epsilon: 1e-6, sharing: KeySharing::Cycled };
    let inputs = [qkv.unwrap(), unwritten(on, [tokens, 4096], dtype), a, b];
    results.push(on.ops.gated_delta_net(inputs, weights, &mut [window, memory], &places).unwrap());
    results
}

impl Launch {
    fn check_resources(&self) {
        assert_eq!([self.vgpr_spills, self.sgpr_spills, self.scratch_bytes], [0; 3], "spills: {self:?}");
        // A CDNA compute unit and an RDNA workgroup processor each have four SIMDs. For one lane of a
        // SIMD: its registers, the step they are handed out in, and the most waves that it holds.
        let (registers, step, most) = match self.target.as_str() {
            "gfx90a" | "gfx942" => (512, 8, 8),
            "gfx1030" | "gfx1103" => (1024, 16, 16),
            _ => (1536, 24, 16),
        };
        let waves = (2 * self.workgroup.iter().product::<usize>().div_ceil(self.wave_size)).div_ceil(4);
        assert!(waves <= most && waves * self.vgprs.next_multiple_of(step) <= registers, "registers: {self:?}");
        assert!(2 * self.shared_bytes <= 64 << 10, "shared memory: {self:?}");
    }

    fn check_matrix_instruction(&self, dtype: DType) {
        let expected = match (self.target.as_str(), dtype) {
            ("gfx1030", _) | (_, F32) => vec![],
            ("gfx90a", BF16) => vec!["v_mfma_f32_16x16x16bf16_1k".into()],
            ("gfx90a", _) => vec!["v_mfma_f32_16x16x16f16".into()],
            ("gfx942", _) => vec![format!("v_mfma_f32_16x16x16_{}", dtype.name())],
            _ => vec![format!("v_wmma_f32_16x16x16_{}", dtype.name())],
        };
        assert_eq!(self.matrix_in_code, expected, "{self:?}");
    }
}

#[test]
#[ignore = "needs the interpreter, compiling only, and its report"]
fn no_kernel_spills_or_crowds_out_a_second_workgroup() {
    let on = On::gpu_native();
    let mut cases = Vec::new();
    for (index, layer) in LAYERS.into_iter().enumerate() {
        // The direct schedule, then each tile height.
        let counts = [1, 64, 20 * layer[0] / layer[1], 2048];
        let dtypes: &[_] =
            if index == 2 { &[[BF16, BF16], [F16, F16], [F16, BF16], [BF16, F32]] } else { &[[BF16, BF16]] };
        for (&dtypes, tokens) in dtypes.iter().flat_map(|dtypes| counts.map(|tokens| (dtypes, tokens))) {
            cases.push((dtypes[1], launches_of(&on, || expert_layer(&on, layer, tokens, dtypes))));
        }
    }
    for (dtype, tokens) in [(BF16, 1), (BF16, 512), (F32, 1), (F32, 512)] {
        cases.push((
            dtype,
            launches_of(&on, || (dense_layers(&on, tokens, [BF16, dtype]), other_ops(&on, tokens, dtype))),
        ));
    }
    cases.extend([1, 4, 32].map(|tokens| (BF16, launches_of(&on, || normed_layers(&on, tokens)))));
    cases.push((BF16, launches_of(&on, || other_ops(&on, 4, BF16))));
    cases.push((BF16, launches_of(&on, || cached_layer(&on, 1))));
    for (stored, dtype) in [(Some(BF16), BF16), (Some(F32), BF16), (Some(F32), F32), (None, BF16)] {
        cases.push((dtype, launches_of(&on, || backward_pass(&on, stored, dtype))));
    }
    // Every encoding, and the commonest file's, on the direct schedule and in the tallest tiles.
    for encodings in layers().into_iter().chain([[Encoding::Q4K, Encoding::Q4K, Encoding::Q6K]]) {
        let relaxed = On { ops: on.ops.relaxed(), ..On::gpu_native() };
        for (on, tokens) in [(&on, 1), (&relaxed, 1), (&relaxed, 2048)] {
            cases.push((BF16, launches_of(on, || packed_layer(on, LAYERS[0], tokens, encodings))));
        }
    }
    for (dtype, launches) in cases {
        launches.iter().for_each(Launch::check_resources);
        launches
            .iter()
            .filter(|launch| {
                ["tiled", "flash_attention_matrix", "backward"].iter().any(|it| launch.kernel.starts_with(it))
            })
            .for_each(|launch| launch.check_matrix_instruction(dtype));
    }
    every_kernel_is_in_the_report();
}

/// Also prints the counts that the roofline estimate in `docs/rocm.md` rests on.
#[test]
#[ignore = "needs the interpreter and its report"]
fn one_token_loads_each_weight_once_and_128_bits_at_a_time() {
    let on = On::gpu_native();
    for (layer @ [_, top_k, width, hidden], stored) in
        LAYERS.map(|layer| (layer, BF16)).into_iter().chain([(LAYERS[3], F16)])
    {
        let launches = launches_of(&on, || expert_layer(&on, layer, 1, [stored, BF16]));
        let [first, second] =
            launches.iter().filter(|launch| launch.kernel.starts_with("direct")).collect::<Vec<_>>()[..]
        else {
            panic!("one token should take two direct kernels: {launches:?}")
        };
        // The buffers are x, then the weight, then up.
        let bytes = top_k * width * hidden * 2;
        for buffer in [&first.buffers[1], &first.buffers[2], &second.buffers[1]] {
            let loaded = buffer.loaded.values().sum::<usize>() + buffer.scalar_loaded;
            assert_eq!([buffer.loaded["b128"], loaded], [bytes; 2], "{layer:?}: {buffer:?}");
        }
        let vector = first.instructions["vector_alu"] + second.instructions["vector_alu"];
        println!("{} {layer:?} {stored:?}: {} weight bytes, {vector} vector instructions", first.target, 3 * bytes);
    }
}

/// Shuffled integers also have a table of each column's group, which all rows share, and so read, as they do the input.
#[test]
#[ignore = "needs the interpreter and its report"]
fn one_token_loads_packed_rows_once_and_128_bits_at_a_time() {
    let (on, shape @ [_, out, depth]) = (On::gpu_native(), [1, 256, 2048]);
    for (encoding, ops) in encodings().into_iter().flat_map(|it| [(it, on.ops), (it, on.ops.relaxed())]) {
        let (name, weight) = (encoding.to_string(), packed(&on, encoding, shape));
        let launches = launches_of(&on, || ops.linear(unwritten(&on, [1, depth], BF16), &weight));
        let launch = launches.iter().find(|launch| launch.kernel.starts_with("direct")).unwrap();
        let table = if name.ends_with("SHUFFLED") { 2 * depth } else { 0 };
        let (buffer, bytes) = (&launch.buffers[1], encoding.bytes(shape).unwrap() as usize + (out - 1) * table);
        let loaded = buffer.loaded.values().sum::<usize>() + buffer.scalar_loaded;
        // What follows the rows of these is their grid, from which a byte is looked up for each weight.
        let has_grid = ["IQ1", "IQ2", "IQ3"].iter().any(|family| name.starts_with(family));
        let rows = (encoding.bytes([2, out, depth]).unwrap() - encoding.bytes(shape).unwrap()) as usize;
        let expected = if has_grid { [rows, rows + out * depth] } else { [bytes; 2] };
        // A lane's codes of IQ1 are only 64 bits.
        let wide = if name.starts_with("IQ1") {
            buffer.loaded["b128"] + buffer.loaded["b64"] - out * depth
        } else {
            buffer.loaded["b128"]
        };
        assert_eq!([wide, loaded], expected, "{name}: {buffer:?}");
        if ops != on.ops && table == 0 {
            let per_weight = (launch.instructions["vector_alu"] * launch.wave_size) as f64 / (out * depth) as f64;
            println!("{} {name}: {per_weight:.1} vector operations a weight", launch.target);
            let limit = if has_grid {
                5.5
            } else if name.starts_with("FP8") {
                9.5
            } else {
                5.0
            };
            assert!(per_weight <= limit, "{name}: {per_weight} vector operations a weight");
        }
    }
}

/// What `docs/rocm.md` estimates for a prompt rests on these two, at Qwen3.5's widths.
#[test]
#[ignore = "needs the interpreter and its report"]
fn a_prompt_takes_few_vector_instructions() {
    let on = On { ops: On::gpu_native().ops.relaxed(), ..On::gpu_native() };
    let operations = |launches: &[Launch], kernel: &str| {
        let own = launches.iter().filter(|launch| launch.kernel.starts_with(kernel));
        own.map(|launch| launch.instructions["vector_alu"] * launch.wave_size).sum::<usize>() as f64
    };
    // Each expert has 16 routes, as in a prompt of 512 tokens.
    let layer @ [experts, _, width, hidden] = [2, 1, 512, 2048];
    let launches = launches_of(&on, || packed_layer(&on, layer, 32, [Encoding::Q4K; 3]));
    let per_weight = operations(&launches, "tiled") / (3 * experts * width * hidden) as f64;

    let (tokens, heads) = (256, 2);
    let launches = launches_of(&on, || {
        let (gates, rates) =
            ([(); 2].map(|()| unwritten(&on, [tokens, heads], BF16)), [(); 2].map(|()| unwritten(&on, [heads], F32)));
        let (qkv, mut memory) =
            (unwritten(&on, [tokens, 512], BF16), Cache::new([1, heads, 128, 128], F32, &on.device));
        on.ops.delta_rule(qkv, gates, rates, KeySharing::Cycled, &mut memory, &on.places(&prompt(0, 0..tokens)))
    });
    let per_head = operations(&launches, "delta") / (tokens * heads) as f64;

    let target = launches[0].target.as_str();
    println!("{target}: {per_weight:.2} vector operations a weight, and {per_head:.0} a token and head");
    let limits = match target {
        // It has no matrix cores, so the products count too.
        "gfx1030" => [29.0, 135_000.0],
        // Two lanes of RDNA 3 supply each value of an operand.
        "gfx1100" => [4.1, 19_000.0],
        _ => [4.1, 12_500.0],
    };
    assert!(per_weight <= limits[0] && per_head <= limits[1], "{per_weight} and {per_head} are over {limits:?}");
}

/// The names of the functions that `#[cube(launch…)]` makes kernels of.
fn kernels_in(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|entry| kernels_in(&entry.unwrap().path())).collect();
    }
    let source = std::fs::read_to_string(path).unwrap();
    let name = |item: &str| item.split_once("fn ").unwrap().1.split(['<', '(']).next().unwrap().to_owned();
    source.split("\n#[cube(launch").skip(1).map(name).collect()
}

/// Run after the suite and after `selftest`, so that no new kernel can be left out of either.
#[test]
#[ignore = "needs the report of an earlier run on the interpreter"]
fn every_kernel_is_in_the_report() {
    let report = report();
    let launched: BTreeSet<&str> = report.iter().map(|launch| launch.kernel.as_str()).collect();
    let kernels = kernels_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(kernels.iter().any(|kernel| kernel == "tiled_early"), "the search for kernels is broken: {kernels:?}");
    for kernel in kernels {
        let expected = match kernel.as_str() {
            // That target has no matrix cores.
            "flash_attention_matrix_early" | "delta_scan_matrix" => report[0].target != "gfx1030",
            // These are Vulkan's way to matrix cores. `.ci/vulkan` checks that they run.
            "scale_rows" | "cooperative_tiles" | "cache_exponents" | "flash_attention_cooperative" => false,
            // Only Hopper has `wgmma`.
            "interleave_slices_early" => false,
            _ => true,
        };
        let found = launched.iter().any(|name| name.starts_with(&format!("{kernel}_")));
        assert_eq!(found, expected, "whether `{kernel}` was launched");
    }
}
