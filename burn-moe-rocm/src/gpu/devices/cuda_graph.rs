//! Relaxing the edges between [early](crate::gpu::early) kernels, in a CUDA graph that CubeCL is capturing.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};

use burn_cubecl::CubeDevice;
use cubecl::cuda::CudaRuntime;
use cubecl::device_handle::DeviceHandle;
use cubecl_runtime::runtime::Runtime;
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUfunction, CUgraph, CUgraphNode, CUgraphNodeType, CUresult, CUstream};

use crate::gpu::early::starts_early;
use crate::{Error, Result};

type Server = <CudaRuntime as Runtime>::Server;

/// `CUgraphEdgeData`: the source's port, the target's port, the edge's type, and padding.
type EdgeData = [u8; 8];
const ORDINARY: EdgeData = [0; 8];
const PROGRAMMATIC: EdgeData = [1, 0, 1, 0, 0, 0, 0, 0];

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
struct KernelNode {
    function: CUfunction,
    rest: [u64; 8],
}

type ChangeEdges =
    unsafe extern "C" fn(CUgraph, *const CUgraphNode, *const CUgraphNode, *const EdgeData, usize) -> CUresult;

/// Functions of CUDA 12.3's driver. cudarc declares them only if the toolkit at build time was that new.
struct Driver {
    capture_info:
        unsafe extern "C" fn(CUstream, *mut u32, *mut u64, *mut CUgraph, *const (), *const (), *const ()) -> CUresult,
    edges: unsafe extern "C" fn(CUgraph, *mut CUgraphNode, *mut CUgraphNode, *mut EdgeData, *mut usize) -> CUresult,
    remove_edges: ChangeEdges,
    add_edges: ChangeEdges,
    kernel_node: unsafe extern "C" fn(CUgraphNode, *mut KernelNode) -> CUresult,
    function_name: unsafe extern "C" fn(*mut *const c_char, CUfunction) -> CUresult,
}

/// Relaxes the graph that `device` is capturing, if it is, and returns how many edges that changed.
pub fn relax_edges(device: &CubeDevice) -> Result<usize> {
    let client = device.client();
    let Some(driver) = starts_early(client.properties()).then(Driver::load).flatten() else { return Ok(0) };
    // The server's own thread is the one that captures, and no launch can come between.
    let relaxed = DeviceHandle::<Server>::new(client.service_id().device).submit_blocking(move |server| {
        // SAFETY: a server keeps its streams for as long as it lives.
        unsafe { streams(server).into_iter().map(|stream| driver.relax(stream)).sum::<std::result::Result<_, _>>() }
    });
    let failed = |cause: String| Error::Unavailable(format!("NVIDIA's driver cannot change a captured graph: {cause}"));
    relaxed.map_err(|error| failed(format!("{error:?}")))?.map_err(|error| failed(error.to_string()))
}

/// The server's streams. Its `Debug` text is the only place where CubeCL, whose version is pinned, shows them.
fn streams(server: &Server) -> Vec<CUstream> {
    let text = format!("{server:?}");
    let handles = text.split("stream: Stream { sys: 0x").skip(1);
    handles.filter_map(|rest| Some(usize::from_str_radix(rest.split_once(',')?.0, 16).ok()? as CUstream)).collect()
}

impl Driver {
    /// `None` if the driver is too old.
    fn load() -> Option<Self> {
        // SAFETY: a CUDA device is open, so the library is there. The fields have the signatures of `cuda.h`.
        unsafe {
            let library = sys::culib();
            Some(Self {
                capture_info: *library.get(b"cuStreamGetCaptureInfo_v3").ok()?,
                edges: *library.get(b"cuGraphGetEdges_v2").ok()?,
                remove_edges: *library.get(b"cuGraphRemoveDependencies_v2").ok()?,
                add_edges: *library.get(b"cuGraphAddDependencies_v2").ok()?,
                kernel_node: *library.get(b"cuGraphKernelNodeGetParams_v2").ok()?,
                function_name: *library.get(b"cuFuncGetName").ok()?,
            })
        }
    }

    /// # Safety
    ///
    /// `stream` must exist.
    unsafe fn relax(&self, stream: CUstream) -> std::result::Result<usize, DriverError> {
        let (mut status, mut graph, mut count) = (0, null_mut(), 0);
        // SAFETY: the graph is the driver's own, and every list has as many entries as it is said to.
        unsafe {
            (self.capture_info)(stream, &mut status, null_mut(), &mut graph, null(), null(), null()).result()?;
            if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32 {
                return Ok(0);
            }
            (self.edges)(graph, null_mut(), null_mut(), null_mut(), &mut count).result()?;
            if count == 0 {
                return Ok(0);
            }
            let (mut from, mut to, mut data) =
                (vec![null_mut(); count], vec![null_mut(); count], vec![ORDINARY; count]);
            (self.edges)(graph, from.as_mut_ptr(), to.as_mut_ptr(), data.as_mut_ptr(), &mut count).result()?;
            let mut relaxed = 0;
            for ((from, to), data) in from.iter().zip(&to).zip(data) {
                if data == ORDINARY && self.is_early(*from)? && self.is_early(*to)? {
                    (self.remove_edges)(graph, from, to, &ORDINARY, 1).result()?;
                    (self.add_edges)(graph, from, to, &PROGRAMMATIC, 1).result()?;
                    relaxed += 1;
                }
            }
            Ok(relaxed)
        }
    }

    /// # Safety
    ///
    /// `node` must exist.
    unsafe fn is_early(&self, node: CUgraphNode) -> std::result::Result<bool, DriverError> {
        let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        let (mut kernel, mut name) = (KernelNode { function: null_mut(), rest: [0; 8] }, null());
        // SAFETY: each call writes one value of the type that it is given, and a name lives as long as its function.
        unsafe {
            sys::cuGraphNodeGetType(node, &mut kind).result()?;
            if kind != CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL {
                return Ok(false);
            }
            (self.kernel_node)(node, &mut kernel).result()?;
            (self.function_name)(&mut name, kernel.function).result()?;
            // CubeCL appends the kernel's types to its name.
            Ok(CStr::from_ptr(name).to_string_lossy().contains("_early_"))
        }
    }
}
