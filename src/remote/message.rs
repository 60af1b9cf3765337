//! The arguments and the results of the op that a worker runs.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::tensor::{DType, TensorData};
use burn_moe_common::{PoolOptions, StateSize};
use burn_moe_rocm::CacheType;
use serde::{Deserialize, Serialize};

use crate::session::{CacheCopy, Token};

/// The name of the op in Burn's remote backend. Its argument and its result each start with their side's release.
pub const OP: &str = "burn_moe.stage";
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// A digest of each of a checkpoint's tensors, and of its settings.
pub type Identity = BTreeMap<String, u64>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Describe,
    /// Loads some layers, in place of any others.
    Load(Assignment),
    /// Asks how large a pool fits beside them.
    Pool(PoolOptions),
    /// Allocates caches.
    Open(StateSize),
    /// The next four name caches or a snapshot by the number that they were made with.
    Copy(u64),
    Run(u64, StagePass),
    Snapshot {
        caches: u64,
        slot: usize,
        length: usize,
    },
    Restore {
        caches: u64,
        slot: usize,
        snapshot: u64,
    },
    Free(u64),
    /// Does nothing, but only once all earlier work has ended.
    Ping,
    /// Frees everything.
    Unload,
    /// Asks again for a reply that was [pending](Reply::Pending).
    Wait,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub layers: Range<usize>,
    /// Those that the client's user chose, which a worker follows.
    pub dtype: Option<DType>,
    pub cache_type: Option<CacheType>,
    /// What must fit beside the weights.
    pub sequences: usize,
    pub context: usize,
    pub pool: Option<PoolOptions>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StagePass {
    pub copies: Vec<CacheCopy>,
    pub tokens: Vec<Token>,
    /// The pages of each slot in the pass, if the caches are paged.
    pub pages: Option<Vec<(usize, Vec<u32>)>>,
    /// `[tokens, hidden_size]`.
    pub stream: TensorData,
    pub wants_routes: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    pub identity: Identity,
    /// The bytes that its devices have for a model.
    pub memory: u64,
    pub prefill_tokens: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Described(Description),
    Sized(StateSize),
    Made(u64),
    /// The residual stream after its layers, and their routes if those were wanted.
    Ran(TensorData, Vec<(usize, usize, Vec<i32>)>),
    /// The work goes on. Replies come often enough for a client to tell a slow worker from a dead one.
    Pending,
    Failed(String),
}

/// Whether a stream that has arrived is `[tokens, width]` floats, with all their bytes.
pub fn is_stream(stream: &TensorData, [tokens, width]: [usize; 2]) -> bool {
    let is_float = [DType::F64, DType::F32, DType::F16, DType::BF16].contains(&stream.dtype());
    is_float
        && stream.shape()[..] == [tokens, width]
        && stream.as_bytes().len() == tokens * width * stream.dtype().size()
}
