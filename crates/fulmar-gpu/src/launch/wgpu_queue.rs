//! Encodes and submits work through wgpu.

use super::{
    Buffer, Command, Handle, Queue, Result, brief,
    wgpu::{Language, Memory, Shared},
};
use cubecl::wgpu::wgpu;
use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
};

/// Bytes of writes that may wait in staging memory.
const STAGING: usize = 64 << 20;

pub struct Encoder {
    shared: Arc<Shared>,
    /// Work that has not been submitted yet.
    open: Option<wgpu::CommandEncoder>,
    staged: usize,
    reads: VecDeque<Read>,
    spare: Vec<wgpu::Buffer>,
}

struct Read {
    buffer: wgpu::Buffer,
    bytes: u64,
    submission: wgpu::SubmissionIndex,
    mapped: mpsc::Receiver<std::result::Result<(), wgpu::BufferAsyncError>>,
}

/// The dispatches of each submission. wgpu cannot replay a command buffer, so they are encoded anew.
struct Recording(Vec<Vec<Dispatch>>);

struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    grid: [u32; 3],
    arguments: Arguments,
}

enum Arguments {
    Bound(wgpu::BindGroup),
    /// wgpu cannot see through addresses, so it is told which buffers need barriers.
    Addressed {
        addresses: Vec<u64>,
        changing: Vec<wgpu::Buffer>,
    },
}

fn raw(buffer: &Buffer) -> &wgpu::Buffer {
    &buffer.handle.get::<Memory>().buffer
}

fn for_kernels(buffer: &wgpu::Buffer) -> wgpu::BufferTransition<&wgpu::Buffer> {
    wgpu::BufferTransition { buffer, state: wgpu::BufferUses::STORAGE_READ_WRITE }
}

impl Encoder {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, open: None, staged: 0, reads: VecDeque::new(), spare: Vec::new() }
    }

    fn encoder(&mut self) -> &mut wgpu::CommandEncoder {
        self.open.get_or_insert_with(|| self.shared.device.create_command_encoder(&Default::default()))
    }

    fn submit(&mut self) -> wgpu::SubmissionIndex {
        self.shared.queue.submit(self.open.take().map(wgpu::CommandEncoder::finish))
    }

    fn wait(&self, submission: wgpu::SubmissionIndex) -> Result<()> {
        self.shared
            .device
            .poll(wgpu::PollType::Wait { submission_index: Some(submission), timeout: None })
            .map_err(brief)?;
        self.shared.check()
    }

    fn arguments(&self, pipeline: &wgpu::ComputePipeline, buffers: &[Buffer]) -> Arguments {
        if self.shared.language == Language::Spirv {
            let addresses = buffers
                .iter()
                .chain(&buffers[..1])
                .map(|buffer| buffer.handle.get::<Memory>().address)
                .collect();
            let changing =
                buffers.iter().filter(|buffer| !buffer.constant).map(|buffer| raw(buffer).clone()).collect();
            return Arguments::Addressed { addresses, changing };
        }
        let bound = (0..).zip(buffers.iter().map(raw).chain([&self.shared.lengths]));
        let entries: Vec<_> = bound
            .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
            .collect();
        let layout = &pipeline.get_bind_group_layout(0);
        Arguments::Bound(self.shared.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout,
            entries: &entries,
        }))
    }
}

impl Queue for Encoder {
    fn write(&mut self, buffer: &Buffer, offset: u64, bytes: &[u8]) -> Result<()> {
        // A write happens ahead of whatever is submitted next.
        if self.open.is_some() {
            self.submit();
        }
        self.shared.queue.write_buffer(raw(buffer), offset, bytes);
        if buffer.constant {
            self.encoder().transition_resources([for_kernels(raw(buffer))].into_iter(), std::iter::empty());
        }
        self.staged += bytes.len();
        if self.staged > STAGING { self.drain() } else { Ok(()) }
    }

    fn copy(&mut self, from: &Buffer, to: &Buffer) -> Result<()> {
        self.encoder().copy_buffer_to_buffer(raw(from), 0, raw(to), 0, from.bytes);
        Ok(())
    }

    fn run(&mut self, commands: Vec<Command<Handle>>) -> Result<()> {
        let recording = self.record(commands)?;
        self.replay(&recording)
    }

    fn record(&mut self, commands: Vec<Command<Handle>>) -> Result<Handle> {
        let dispatch = |command: &Command<Handle>| {
            let Command::Launch { kernel, grid, buffers } = command else {
                unreachable!("cuBLAS is for CUDA")
            };
            let pipeline = kernel.get::<wgpu::ComputePipeline>().clone();
            Dispatch {
                arguments: self.arguments(&pipeline, buffers),
                pipeline,
                grid: grid.map(|side| side as u32),
            }
        };
        let parts = commands.split(|command| matches!(command, Command::Break));
        let recording = Recording(parts.map(|part| part.iter().map(dispatch).collect()).collect());
        self.shared.check().map(|()| Handle::new(recording))
    }

    fn replay(&mut self, recording: &Handle) -> Result<()> {
        for (index, dispatches) in recording.get::<Recording>().0.iter().enumerate() {
            if index > 0 {
                self.submit();
            }
            let mut pass = self.encoder().begin_compute_pass(&Default::default());
            for Dispatch { pipeline, grid: [x, y, z], arguments } in dispatches {
                pass.set_pipeline(pipeline);
                match arguments {
                    Arguments::Bound(group) => pass.set_bind_group(0, group, &[]),
                    Arguments::Addressed { addresses, changing } => {
                        pass.set_immediates(0, bytemuck::cast_slice(addresses));
                        pass.transition_resources(changing.iter().map(for_kernels), std::iter::empty());
                    }
                }
                pass.dispatch_workgroups(*x, *y, *z);
            }
        }
        self.shared.check()
    }

    fn start_read(&mut self, from: &Buffer, bytes: usize) -> Result<()> {
        let bytes = bytes as u64;
        let buffer = self.spare.pop().filter(|spare| spare.size() >= bytes).unwrap_or_else(|| {
            let usage = wgpu::BufferUsages::MAP_READ | wgpu::BufferUsages::COPY_DST;
            let size = bytes.max(1 << 20);
            self.shared.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            })
        });
        self.encoder().copy_buffer_to_buffer(raw(from), 0, &buffer, 0, bytes);
        let submission = self.submit();
        self.shared.check()?;
        let (sender, mapped) = mpsc::channel();
        buffer.map_async(wgpu::MapMode::Read, ..bytes, move |outcome| drop(sender.send(outcome)));
        self.reads.push_back(Read { buffer, bytes, submission, mapped });
        Ok(())
    }

    fn lend_read(&mut self, look: &mut dyn FnMut(&[u32])) -> Result<()> {
        let Read { buffer, bytes, submission, mapped } = self.reads.pop_front().expect("a read was started");
        self.wait(submission)?;
        mapped.recv().map_err(brief)?.map_err(brief)?;
        look(bytemuck::cast_slice(&buffer.get_mapped_range(..bytes).map_err(brief)?[..]));
        buffer.unmap();
        self.spare.push(buffer);
        self.staged = 0;
        Ok(())
    }

    fn forget_read(&mut self) {
        self.reads.pop_back();
    }

    fn drain(&mut self) -> Result<()> {
        self.staged = 0;
        let submission = self.submit();
        self.wait(submission)
    }
}

impl Drop for Encoder {
    fn drop(&mut self) {
        // A failed device has no work left to wait for.
        let _ = self.drain();
    }
}
