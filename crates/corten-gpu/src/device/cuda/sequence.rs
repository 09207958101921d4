//! Runs launches as one CUDA graph, in which each kernel may start before the previous one has ended.

use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use corten_ir::{Result, ensure};
use cudarc::driver::sys::{self, CUlaunchAttributeID::*};

use super::driver::{Owned, check, output, synchronize};
use super::{Cuda, Function, address, tensor_map};
use crate::device::{Argument, Fault, Launch, Location, Place, Sequence, own};
use crate::print::ptx::PREFETCH_BYTES;

/// If only so many launches at the start check indices, as an embedding's do, a run waits for those alone.
const LONGEST_HEAD: usize = 8;

/// The launches after the head as a graph, and the addresses of the ports with which it runs.
struct Graph {
    executable: Owned,
    _definition: Owned,
    nodes: Vec<usize>,
    ports: Vec<u64>,
}

pub struct Replay {
    cuda: Arc<Cuda>,
    overlaps: bool,
    launches: Vec<Launch>,
    /// How many launches come before the graph, and an event that follows them.
    head: usize,
    checked: Owned,
    /// Each launch of the graph that touches a port, and that port.
    port_users: Vec<(usize, usize)>,
    /// Pinned, if a launch can fault.
    fault: Option<Owned>,
    has_run: bool,
    /// A run may still be under way.
    is_detached: bool,
    graph: Option<Graph>,
}

/// Room for any parameter.
type Parameter = sys::CUtensorMap;

impl Replay {
    pub(super) fn new(cuda: Arc<Cuda>, launches: Vec<Launch>) -> Result<Self> {
        let ports = |(number, launch): (usize, &Launch)| {
            let port = |argument: &Argument| match argument {
                Argument::Memory(Location::Port(port)) | Argument::TensorMap(Location::Port(port), _) => {
                    Some((number, *port))
                }
                _ => None,
            };
            launch.arguments.iter().filter_map(port).collect::<Vec<_>>()
        };
        let checking = launches.iter().rposition(Launch::can_fault).map(|last| last + 1);
        let head = checking.filter(|&count| count <= LONGEST_HEAD).unwrap_or(0);
        Ok(Self {
            head,
            checked: Owned::event(cuda.card)?,
            // Older drivers cannot keep the overlap in a graph.
            overlaps: cuda.target.overlaps_kernels() && cuda.driver_version >= 12_030,
            port_users: launches[head..].iter().enumerate().flat_map(ports).collect(),
            fault: launches.iter().any(Launch::can_fault).then(|| Owned::pinned_memory(cuda.card, 16)).transpose()?,
            launches,
            cuda,
            has_run: false,
            is_detached: false,
            graph: None,
        })
    }

    fn parameters(&self, launch: &Launch, ports: &[Place], clock: u64) -> Result<Vec<Parameter>> {
        let word = |word: u64| Parameter { opaque: [word; 16] };
        let parameter = |argument: &Argument| match argument {
            Argument::Memory(location) => Ok(word(address(location.resolve(ports)))),
            Argument::Size(size) => Ok(word((*size).into())),
            Argument::Fault => Ok(word(self.fault.as_ref().map_or(0, |fault| fault.handle))),
            Argument::TensorMap(location, map) => {
                tensor_map::encode(address(location.resolve(ports)), map, self.cuda.driver_version)
            }
        };
        let (upcoming, bytes) = launch.upcoming.as_ref().map_or((0, 0), |(place, bytes)| (address(place), *bytes));
        let implicit = [upcoming, (bytes - bytes % PREFETCH_BYTES) as u64, clock];
        launch.arguments.iter().map(parameter).chain(implicit.map(word).map(Ok)).collect()
    }

    fn enqueue(
        &self,
        launch: &Launch,
        stream: sys::CUstream,
        ports: &[Place],
        overlaps: bool,
        clock: u64,
    ) -> Result<()> {
        let mut parameters = self.parameters(launch, ports, clock)?;
        // SAFETY: zeros are a valid attribute.
        let blank = |id| sys::CUlaunchAttribute { id, ..unsafe { mem::zeroed() } };
        let (mut cluster, mut overlap) = (
            blank(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION),
            blank(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION),
        );
        cluster.value.clusterDim =
            sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: launch.cluster as u32, y: 1, z: 1 };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let mut attributes: Vec<_> =
            [(launch.cluster > 1).then_some(cluster), overlaps.then_some(overlap)].into_iter().flatten().collect();
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the parameters are those for which the kernel was printed, and it stays within their sizes.
        check(unsafe {
            sys::cuLaunchKernelEx(&config, function(launch), pointers(&mut parameters).as_mut_ptr(), ptr::null_mut())
        })
    }

    /// With `clocks`, each launch notes in the next word there when it ends.
    fn capture<'a>(
        &self,
        launches: impl Iterator<Item = &'a Launch>,
        ports: &[Place],
        clocks: Option<u64>,
    ) -> Result<Graph> {
        let stream = Owned::stream(self.cuda.card, false)?;
        let record = |(number, launch): (usize, &Launch)| {
            let clock = clocks.map_or(0, |clocks| clocks + 8 * number as u64);
            self.enqueue(launch, stream.pointer(), ports, self.overlaps && number > 0, clock)?;
            latest_node(&stream)
        };
        // SAFETY: the stream is this function's own, and each pair of functions makes and destroys one kind of object.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(
                stream.pointer(),
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            ))?;
            let nodes: Result<Vec<usize>> = launches.enumerate().map(record).collect();
            let definition = Owned::new(
                self.cuda.card,
                |graph| sys::cuStreamEndCapture(stream.pointer(), graph),
                |graph| sys::cuGraphDestroy(graph as _),
            );
            let (nodes, definition) = (nodes?, definition?);
            let instantiate = |executable| sys::cuGraphInstantiateWithFlags(executable, definition.pointer(), 0);
            let executable =
                Owned::new(self.cuda.card, instantiate, |executable| sys::cuGraphExecDestroy(executable as _))?;
            Ok(Graph { executable, _definition: definition, nodes, ports: ports.iter().map(address).collect() })
        }
    }

    /// Tells the graph's nodes about the ports that have moved.
    fn redirect(&self, graph: &mut Graph, ports: &[Place]) -> Result<()> {
        let moved = self.port_users.iter().filter(|&&(_, port)| graph.ports[port] != address(&ports[port]));
        let mut stale: Vec<usize> = moved.map(|&(number, _)| number).collect();
        stale.dedup();
        for (launch, node) in stale.into_iter().map(|number| (&self.launches[self.head + number], graph.nodes[number]))
        {
            let mut parameters = self.parameters(launch, ports, 0)?;
            let mut pointers = pointers(&mut parameters);
            // SAFETY: the node is this graph's, and gets parameters like those that it has.
            unsafe {
                let old = output(mem::zeroed(), |old| sys::cuGraphKernelNodeGetParams_v2(node as _, old))?;
                let new =
                    sys::CUDA_KERNEL_NODE_PARAMS { kernelParams: pointers.as_mut_ptr(), extra: ptr::null_mut(), ..old };
                check(sys::cuGraphExecKernelNodeSetParams_v2(graph.executable.pointer(), node as _, &new))?;
            }
        }
        graph.ports.iter_mut().zip(ports).for_each(|(known, port)| *known = address(port));
        Ok(())
    }

    fn enqueue_all(&self, launches: &[Launch], stream: sys::CUstream, ports: &[Place]) -> Result<()> {
        launches.iter().try_for_each(|launch| self.enqueue(launch, stream, ports, self.overlaps, 0))
    }

    fn start_all(&mut self, stream: sys::CUstream, ports: &[Place]) -> Result<()> {
        let (head, rest) = self.launches.split_at(self.head);
        if !head.is_empty() {
            self.enqueue_all(head, stream, ports)?;
            // SAFETY: the event is this sequence's, and the stream is null or its device's.
            check(unsafe { sys::cuEventRecord(self.checked.pointer(), stream) })?;
        }
        // Sizes that come only once, as when a cache grows, are not worth a graph, and nor are a few launches.
        if !mem::replace(&mut self.has_run, true) || rest.len() <= 2 {
            return self.enqueue_all(rest, stream, ports);
        }
        let mut graph = self.graph.take().map_or_else(|| self.capture(rest.iter(), ports, None), Ok)?;
        self.redirect(&mut graph, ports)?;
        let started = self.start(&graph, stream);
        self.graph = Some(graph);
        started
    }

    fn start(&self, graph: &Graph, stream: sys::CUstream) -> Result<()> {
        // SAFETY: the memory that the graph refers to is freed or reused only in the order of the streams.
        check(unsafe { sys::cuGraphLaunch(graph.executable.pointer(), stream) })
    }
}

impl Drop for Replay {
    fn drop(&mut self) {
        if self.is_detached {
            // If this fails, nothing runs any more.
            let _ = self.cuda.card.enter(|| synchronize(ptr::null_mut()));
        }
    }
}

/// The node that a stream has just captured.
fn latest_node(stream: &Owned) -> Result<usize> {
    let (mut status, mut count) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0);
    let (stream, unwanted) = (stream.pointer(), ptr::null_mut());
    // SAFETY: the pointers are to live values, and the driver's list is read only if it has an entry.
    unsafe {
        let ask = |nodes: &mut _| {
            sys::cuStreamGetCaptureInfo_v2(stream, &mut status, unwanted, unwanted.cast(), nodes, &mut count)
        };
        let nodes = output(ptr::null(), ask)?;
        ensure!(count == 1, Backend, "NVIDIA's driver did not capture a launch");
        Ok(*nodes as usize)
    }
}

fn function(launch: &Launch) -> sys::CUfunction {
    own::<Function>(&launch.function).handle as _
}

fn pointers(parameters: &mut [Parameter]) -> Vec<*mut c_void> {
    parameters.iter_mut().map(|parameter| ptr::from_mut(parameter).cast()).collect()
}

impl Sequence for Replay {
    fn run(&mut self, ports: &[Place], may_detach: bool) -> Result<Option<Fault>> {
        let (card, detaches) = (self.cuda.card, may_detach && (self.fault.is_none() || self.head > 0));
        let stream = if may_detach { ptr::null_mut() } else { self.cuda.stream.pointer() };
        self.is_detached |= detaches;
        card.enter(|| {
            let started = self.start_all(stream, ports);
            let waited = match self.head {
                _ if !detaches || started.is_err() => synchronize(stream),
                0 => Ok(()),
                // SAFETY: the event is this sequence's.
                _ => check(unsafe { sys::cuEventSynchronize(self.checked.pointer()) }),
            };
            // SAFETY: these are the four pinned words, which no kernel is writing any more.
            let take = |fault: &Owned| Fault::read(unsafe { fault.pointer::<[u32; 4]>().replace([0; 4]) });
            let fault = waited.map(|()| self.fault.as_ref().and_then(take));
            started.and(fault)
        })
    }

    /// Launches overlap, so each is charged with the time from the end of the previous one to its own.
    fn time(&mut self, ports: &[Place]) -> Result<Vec<f64>> {
        const SAMPLES: usize = 9;
        let count = self.launches.len();
        if count == 0 {
            return Ok(Vec::new());
        }
        let (mut clocks, mut samples) = (vec![0u64; count + 1], vec![Vec::new(); count]);
        let on_card = Owned::device_memory(self.cuda.card, 8 * clocks.len())?;
        self.cuda.card.enter(|| {
            // Kernels only raise the clocks, so what the memory held before would win.
            // SAFETY: the memory has this many bytes, and the graph's stream waits for the default one.
            check(unsafe { sys::cuMemsetD8_v2(on_card.handle, 0, 8 * clocks.len()) })?;
            // The first launch runs twice, to start the clock.
            let graph = self.capture(self.launches[..1].iter().chain(&self.launches), ports, Some(on_card.handle))?;
            for _ in 0..SAMPLES {
                self.start(&graph, self.cuda.stream.pointer())?;
                // SAFETY: both ranges have the same words, and the default stream waits for this one.
                check(unsafe { sys::cuMemcpyDtoH_v2(clocks.as_mut_ptr().cast(), on_card.handle, 8 * clocks.len()) })?;
                samples
                    .iter_mut()
                    .zip(clocks.windows(2))
                    .for_each(|(own, pair)| own.push(pair[1].saturating_sub(pair[0])));
            }
            Ok(())
        })?;
        Ok(samples.iter_mut().map(|own| *own.select_nth_unstable(SAMPLES / 2).1 as f64 * 1e-9).collect())
    }
}
