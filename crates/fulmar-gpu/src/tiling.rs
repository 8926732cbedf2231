//! Chooses a projection's compile-time shape from the device and the operands.

use crate::{
    kernels::{
        CHUNK, Isa, TILE,
        multiply::pitch,
        project::{Output, Project, Tiling},
        weights::TABLES,
    },
    launch::Target,
    section::Sections,
};
use fulmar_core::{
    Code, Layout, Quant, Scale,
    probe::{Knob, Load, Site},
};

/// In a multiprocessor of NVIDIA's.
const REGISTERS: usize = 1 << 16;
/// The most words that a lane holds of a tile and chunk in a quantised format.
pub const LIGHT: usize = 20;

/// The rows that a projection's workgroup may have. Few choices keep compilation short.
pub fn classes(target: &Target) -> [usize; 3] {
    if target.isa.ptx { [8, 16, 32] } else { [1, 4, 8] }
}

fn class(target: &Target, rows: usize) -> usize {
    classes(target).into_iter().position(|most| rows <= most).unwrap_or(2)
}

/// With few tiles, two workgroups on each halve the time that it takes to read a large batch.
fn last_class(target: &Target, sections: Sections, output: Output) -> usize {
    if target.isa.ptx && 2 * Project::busy_tiles(sections, output) <= target.processors { 1 } else { 2 }
}

/// The kernel for `live` rows, with no norm or bias.
pub fn projection(target: &Target, sections: Sections, output: Output, live: usize) -> Project {
    let (isa, rows) =
        (target.isa, classes(target)[class(target, live).min(last_class(target, sections, output))]);
    let tiling = match target.choices.is_empty() {
        true => untuned(target, sections, output, rows),
        false => of_class(&site(target, sections, output).chosen(&target.choices), class(target, rows)),
    };
    let (sets, Tiling { warps, tiles, depth }) = (Project::sets_for(output), tiling);
    let (whole, mut resident, mut unpacked) = (warps * depth >= sections.chunks(), None, 0);
    // A quantised gate in small workgroups has registers to spare, for loads that the assembler would make one by one.
    let streams = isa.ptx && sets == 2 && warps == 4 && !whole && sections.held() <= LIGHT;
    if let Some((needed, most)) = one_wave(target, sections, output, rows, tiling) {
        // More than one chunk would crowd out the next kernel, unless multiprocessors are left for that.
        let wanted =
            if 2 * Project::busy_tiles(sections, output) / tiles <= target.processors { depth } else { 1 };
        let needed = |chunks: usize| needed + (20 + 4 * (sections.len() - 1) * depth) * tiles * chunks;
        unpacked = (1..=wanted).rfind(|&chunks| whole && needed(chunks) <= most).unwrap_or(0);
        let needed = needed(unpacked).max(64).next_multiple_of(8);
        resident = Some(REGISTERS / (32 * sets * warps) / if needed + 8 >= most { most } else { needed });
    } else if output == Output::Residual
        && rows <= 16
        && tiles * depth * sections.held() <= LIGHT
        && warps >= 8
    {
        // With few workgroups, each unit may as well have 64 registers. The assembler then issues a chunk's loads
        // together, where it would otherwise wait for each.
        resident = Some(32 / warps);
    } else if streams && rows == 16 && tiles * depth == 1 {
        resident = Some(3);
    }
    // The barrier after copying the row would hold up warps that stream their weights.
    let wanted = live == 1 && (!isa.ptx || whole || is_wide(target, sections));
    let room = shared_bytes(isa, sets * warps * tiles, rows) <= target.shared_bytes / 2;
    let lone = wanted && room && lifts(target, sections);
    Project {
        isa,
        sections,
        output,
        norm: None,
        bias: false,
        count: 0,
        rows,
        tiling,
        lone,
        resident,
        unpacked,
        doubled: rows == 1,
        gathers: streams && rows == 8 && !lone,
    }
}

/// Whether a row of input is short enough for shared memory, with room left for other workgroups.
pub fn lifts(target: &Target, sections: Sections) -> bool {
    2 * CHUNK * sections.chunks() <= target.shared_bytes / 3
}

/// Whether it has so many tiles that only small workgroups can all be resident at once.
fn is_wide(target: &Target, sections: Sections) -> bool {
    let light = target.isa.overlap && sections.usual_held() <= LIGHT;
    light && (4 * target.processors..8 * target.processors).contains(&sections.tiles())
}

/// If all workgroups can be resident, and hold all of their quantised weights or half of a wide projection's, so
/// that those load while the previous kernel still runs: the registers that a unit needs for that, and the most that
/// it may have.
fn one_wave(
    target: &Target,
    sections: Sections,
    output: Output,
    rows: usize,
    Tiling { warps, tiles, depth }: Tiling,
) -> Option<(usize, usize)> {
    let (sets, held) = (Project::sets_for(output), sections.usual_held());
    let groups = Project::busy_tiles(sections, output).div_ceil(tiles * target.processors);
    let (needed, most) =
        (tiles * depth * held + 22, (REGISTERS / (groups * 32 * sets * warps) / 8 * 8).min(128));
    let enough = warps * depth * (1 + usize::from(is_wide(target, sections))) >= sections.chunks();
    let suits = target.isa.overlap && rows == 8 && held <= LIGHT;
    (suits && enough && needed <= most + 2 && most >= 56).then_some((needed, most))
}

fn untuned(target: &Target, sections: Sections, output: Output, rows: usize) -> Tiling {
    let sets = Project::sets_for(output);
    let (chunks, features) = (sections.chunks(), Project::busy_tiles(sections, output));
    let light = sections.usual_held() <= LIGHT;
    // With few tiles, more warps must share each to keep enough loads in flight.
    let few = features <= 2 * target.processors || (light && sets == 2);
    // With very many, and nested scales to decode, small workgroups are faster.
    let nested = sections.iter().all(|section| section.quant().is_some_and(|quant| quant.nesting.is_some()));
    let many = nested && sets * features >= 8 * target.processors;
    let small = many || is_wide(target, sections);
    let most = if small { 4 } else { if few { 16 } else { 8 }.min(target.units / 32) / sets };
    let warps = chunks.div_ceil(chunks.div_ceil(most.min(chunks)));

    // A second tile halves the reads of the input, which matters once they outweigh the weights.
    let even = sections.iter().all(|section| section.tiles.is_multiple_of(2));
    let room = shared_bytes(target.isa, sets * warps * 2, rows) <= target.shared_bytes;
    let heavy_input = match target.isa.ptx {
        true if many => sets == 2 && rows != 16,
        true => rows > 16,
        false => light && (many || rows == 4 || rows == 8 && sections.usual_held() <= 12),
    };
    // A workgroup of 32 rows fills a multiprocessor, so half as many may save a whole wave.
    let enough =
        if rows == 32 { features > target.processors } else { 10 * features / 2 >= 9 * target.processors };
    let pays = heavy_input && enough;
    let tiles = if even && room && pays { 2 } else { 1 };
    // Many warps hide latency better than deep ones, so depth only makes up for a lack of them.
    let crowded = features / tiles * sets * warps > 24 * target.processors;
    let deep = target.isa.ptx && !crowded && tiles == 1 && rows <= 16;
    let depth = if deep { (64 / sections.usual_held()).clamp(1, 2) } else { 1 };
    let each = chunks.div_ceil(warps);
    let mut whole = [each, each.div_ceil(2)].into_iter().map(|depth| Tiling { warps, tiles, depth });
    let fits =
        |&own: &Tiling| tiles * own.depth <= 4 && one_wave(target, sections, output, rows, own).is_some();
    whole.find(fits).unwrap_or(Tiling { warps, tiles, depth: depth.min(each) })
}

/// For a workgroup whose warps have this many tiles between them.
fn shared_bytes(isa: Isa, tiles: usize, rows: usize) -> usize {
    4 * (tiles * rows * pitch(isa) + rows + TABLES)
}

/// Reads the values of [`site`]'s knobs.
fn of_class(values: &[usize], class: usize) -> Tiling {
    Tiling { warps: values[0], tiles: values[1 + 2 * class], depth: values[2 + 2 * class] }
}

/// The warps set the order of sums, so all classes of row count share them.
pub fn site(target: &Target, sections: Sections, output: Output) -> Site {
    let (sets, chunks, classes) = (Project::sets_for(output), sections.chunks(), classes(target));
    let defaults = classes.map(|rows| untuned(target, sections, output, rows));
    // Counts that leave few warps idle in the last round.
    let useful = |&warps: &usize| 12 * chunks.next_multiple_of(warps) <= 13 * chunks;
    let warps = (1..=(target.units.min(1024) / 32 / sets).min(chunks)).filter(useful);
    let mut knobs = vec![Knob::new("warps", warps, defaults[0].warps)];
    for (class, (rows, default)) in classes.into_iter().zip(defaults).enumerate() {
        let divides = |&tiles: &usize| sections.iter().all(|section| section.tiles.is_multiple_of(tiles));
        let most = if class <= last_class(target, sections, output) { 4 } else { 0 };
        let choices = [1, 2, 4].into_iter().filter(|tiles| *tiles <= most && divides(tiles));
        let tiles = Knob::new(format!("tiles@{rows}"), choices, default.tiles);
        let depth = Knob::new(format!("depth@{rows}"), 1..=chunks.min(most), default.depth);
        knobs.extend([tiles, depth].map(|knob| Knob { only: Some(class), ..knob }));
    }
    let (isa, room) = (target.isa, target.shared_bytes);
    let allows = move |values: &[usize]| {
        classes.into_iter().enumerate().all(|(class, rows)| {
            let Tiling { warps, tiles, depth } = of_class(values, class);
            // More would only spill registers, and take long to compile.
            let held = tiles * depth <= 4 && tiles * depth * sections.usual_held() <= 128;
            held && depth <= chunks.div_ceil(warps) && shared_bytes(isa, sets * warps * tiles, rows) <= room
        })
    };
    let loads = [1, classes[1], classes[2]].map(Load::streams).into();
    Site { name: name(sections, output), loads, knobs, allows: Box::new(allows) }
}

/// Such as `gated 4096 to 24576 int4/32/f16+k`.
pub fn name(sections: Sections, output: Output) -> String {
    let kind = match output {
        Output::Logits { .. } => "logits",
        Output::Gated(_) => "gated",
        Output::Residual => "residual",
        _ => "plain",
    };
    let parts: Vec<_> =
        sections.iter().map(|part| format!("{} {}", part.tiles * TILE, layout_name(part.layout))).collect();
    format!("{kind} {} to {}", sections.chunks() * CHUNK, parts.join(", ").to_lowercase())
}

fn layout_name(layout: Layout) -> String {
    let Quant { code, group, scale, offset, nesting } = match layout {
        Layout::Float(float) => return format!("{float:?}"),
        Layout::Quant(quant) => quant,
    };
    let code = match code {
        Code::Int { bits, .. } => format!("int{bits}"),
        Code::Table(_) => "table4".into(),
        other => format!("{other:?}"),
    };
    let group = if group == Quant::WHOLE_ROW { "row".into() } else { group.to_string() };
    let scale = if let Scale::Float(float) = scale { format!("{float:?}") } else { format!("{scale:?}") };
    format!("{code}/{group}/{scale}{}{}", if offset { "+" } else { "" }, nesting.map_or("", |_| "k"))
}
