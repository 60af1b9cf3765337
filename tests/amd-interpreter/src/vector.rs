//! The vector ALU: every encoding of an operation that works on each lane by itself.
//!
//! VOP1/2/3, VOPC, SDWA, DPP, packed maths and dual issue all come down to one or two [`Lanewise`] operations. The
//! operations themselves are in the tables of `ops`.

use half::f16;

use crate::{
    cross_lane::Dpp,
    ops::{self, Kind, Op, Outputs, widen},
    parse::{Base, Field, Line, Operand},
    program::{Run, on_registers},
    settings::Family,
    source::Source,
    wave::{EXEC, PERMUTED, VCC, Wave},
};

pub fn decode(line: &mut Line<'_>, family: Family) -> Option<Run> {
    let name = name(line)?;
    if let Some(name) = name.strip_prefix("pk_") {
        return packed(line, name).map(together);
    }
    if let Some(bits) = name.strip_prefix("swap_") {
        let [a, b] = line.exactly::<2>()?;
        let form = Form::find(&format!("mov_{bits}"), line)?;
        return Some(together([Lanewise::new(form, &[a, b], true)?, Lanewise::new(form, &[b, a], true)?]));
    }
    let (part, dpp) = single(line, name, family)?;
    let parts = [part];
    Some(match dpp {
        None => together(parts),
        Some(dpp) => on_registers(move |wave| {
            let enabled = dpp.permute(wave);
            run(&parts, wave, enabled);
        }),
    })
}

pub fn decode_dual(lines: &mut [Line<'_>; 2], family: Family) -> Option<Run> {
    let [first, second] = lines.each_mut().map(|line| {
        let name = name(line)?;
        single(line, name, family).and_then(|(part, dpp)| dpp.is_none().then_some(part))
    });
    Some(together([first?, second?]))
}

/// The name in the tables: the mnemonic without what only tells the encoding.
fn name(line: &Line<'_>) -> Option<String> {
    let mut name = line.mnemonic.strip_prefix("v_")?.trim_start_matches("dual_");
    for encoding in ["_dpp", "_sdwa", "_e32", "_e64"] {
        name = name.trim_end_matches(encoding);
    }
    Some(ops::canonical(name))
}

fn single(line: &mut Line<'_>, mut name: String, family: Family) -> Option<(Lanewise, Option<Dpp>)> {
    let mut operands = line.operands.clone();
    if name.starts_with("cmpx_") {
        name = name.replace("cmpx_", "cmp_");
        operands.insert(0, Operand::implied(Base::Scalar(EXEC)));
    }
    // These bits say which of the two sources are signed.
    if name.ends_with("_iu8") && line.bits("neg_lo", false)[..2] == [true; 2] {
        name = name.replace("_iu8", "_i8");
    }
    let form = Form::find(&name, line)?;
    let results = usize::from(form.op.result != Kind::Bit) + usize::from(form.op.flag);
    let (results, sources) = operands.split_at_mut_checked(results)?;
    let destination = results.first_mut()?;

    // A 16-bit result leaves the other half of its register alone. CDNA clears it, except in three-source operations.
    let mut preserve = family != Family::Cdna || sources.len() == 3;
    if line.mnemonic.ends_with("_sdwa") {
        preserve = sub_dword(line, destination, sources)?;
    } else if name.starts_with("fma_mix") {
        let (high, is_f16) = (line.bits("op_sel", false), line.bits("op_sel_hi", false));
        for (index, source) in sources.iter_mut().enumerate().take(3) {
            source.widen = is_f16[index];
            source.field = half(is_f16[index] && high[index]);
        }
        destination.field = half(name == "fma_mixhi_f16");
    } else if let Some(high) = line.list("op_sel") {
        // A bit for each source, then one for the destination. RDNA3 and later print most of them as `.h` too.
        for (source, _) in sources.iter_mut().zip(&high).filter(|&(_, &bit)| bit != 0) {
            source.field = Field::HIGH;
        }
        if high.len() > sources.len() && high.last() == Some(&1) {
            destination.field = Field::HIGH;
        }
    }

    let mut dpp = None;
    if line.modifiers.iter().any(|&(key, _)| key == "row_mask" || key == "dpp8") {
        let source = sources.first_mut().filter(|source| source.count == 1)?;
        dpp = Some(Dpp::decode(line, source.vector()?)?);
        source.base = Base::Vector(PERMUTED);
    }
    Some((Lanewise::new(form, &operands, preserve)?, dpp))
}

fn half(high: bool) -> Field {
    if high { Field::HIGH } else { Field::WHOLE }
}

/// Applies SDWA's selectors. Returns whether the rest of the destination is preserved.
fn sub_dword(line: &mut Line<'_>, destination: &mut Operand, sources: &mut [Operand]) -> Option<bool> {
    let mut select = |name: &str| match line.text(name).and_then(|value| value.split_once('_')) {
        Some(("BYTE", index)) => Some(Field { offset: 8 * index.parse::<u32>().ok()?, width: 8 }),
        Some(("WORD", index)) => Some(Field { offset: 16 * index.parse::<u32>().ok()?, width: 16 }),
        Some(_) => None,
        None => Some(Field::WHOLE),
    };
    destination.field = select("dst_sel")?;
    for (source, name) in sources.iter_mut().zip(["src0_sel", "src1_sel"]) {
        source.field = select(name)?;
    }
    match line.text("dst_unused") {
        Some("UNUSED_PRESERVE") => Some(true),
        Some("UNUSED_PAD") | None => Some(false),
        Some(_) => None,
    }
}

/// One operation on the low elements and one on the high: halves of a register, or on CDNA registers of a pair.
fn packed(line: &mut Line<'_>, name: &str) -> Option<[Lanewise; 2]> {
    let form = Form::find(name, line)?;
    let selected = [line.bits("op_sel", false), line.bits("op_sel_hi", true)];
    let negated = [line.bits("neg_lo", false), line.bits("neg_hi", false)];
    let element = |operand: Operand, high: bool| {
        if form.op.result.is_16_bit() {
            Some(Operand { field: half(high), ..operand })
        } else {
            operand.word(usize::from(high))
        }
    };
    let (&destination, sources) = line.operands.split_first()?;
    let [low, high] = [0, 1].map(|part: usize| {
        let mut operands = vec![element(destination, part == 1)?];
        if name == "mov_b32" {
            // Not an elementwise move: each word of the result comes from a source of its own.
            operands.push(element(*sources.get(part)?, selected[0][part])?);
        } else {
            for (index, &source) in sources.iter().enumerate().take(3) {
                operands.push(Operand { negate: negated[part][index], ..element(source, selected[part][index])? });
            }
        }
        Lanewise::new(form, &operands, true)
    });
    Some([low?, high?])
}

/// An operation with its `clamp` modifier resolved.
#[derive(Clone, Copy)]
struct Form {
    op: &'static Op,
    clamp_to_unit: bool,
}

impl Form {
    /// `clamp` limits a float to [0, 1]. It makes an integer operation saturate, which takes a table entry of its own.
    fn find(name: &str, line: &mut Line<'_>) -> Option<Self> {
        let op = ops::vector(name)?;
        let clamp = line.flag("clamp");
        if clamp && !matches!(op.result, Kind::F32 | Kind::F16) {
            return Some(Self { op: ops::vector(&format!("{name}+clamp"))?, clamp_to_unit: false });
        }
        Some(Self { op, clamp_to_unit: clamp })
    }
}

struct Lanewise {
    form: Form,
    sources: Vec<(usize, Source)>,
    destination: Option<Destination>,
    /// The scalar register that takes the flags: a comparison's result, or carries.
    flags: Option<usize>,
}

#[derive(Clone, Copy)]
struct Destination {
    register: usize,
    words: usize,
    shift: u32,
    /// The bits that take the result.
    written: u32,
    /// The bits that keep their value. The others are cleared.
    kept: u32,
}

impl Lanewise {
    /// `operands` are in the order of the text: result, flags, sources.
    fn new(form: Form, operands: &[Operand], preserve: bool) -> Option<Self> {
        let op = form.op;
        let mut operands = operands.iter().copied();
        let written = if op.result == Kind::Bit { None } else { Some(operands.next()?) };
        let flags = if op.flag { Some(operands.next()?.scalar_destination()?) } else { None };
        let mut sources: Vec<Operand> = operands.collect();
        op.complete(&mut sources, written, VCC);

        let destination = match written {
            None => None,
            Some(operand) => {
                let low_half = operand.field == Field::WHOLE && op.result.is_16_bit();
                let field = if low_half { Field::LOW } else { operand.field };
                Some(Destination {
                    register: operand.vector()?,
                    words: if op.result == Kind::B64 { 2 } else { 1 },
                    shift: field.offset,
                    written: field.mask(),
                    kept: if preserve { !field.mask() } else { 0 },
                })
            }
        };
        Some(Self { form, sources: Source::words(&sources, op.sources)?, destination, flags })
    }

    /// Computes 32 lanes, active or not, into `wave.pending[part]`.
    #[inline(always)]
    fn compute(&self, wave: &mut Wave, half: usize, part: usize) {
        let mut rows = [0; 6];
        for &(slot, ref source) in &self.sources {
            rows[slot] = source.stage(wave, half, slot);
        }
        let file = wave.vgpr.as_chunks::<32>().0;
        let outputs = &mut wave.pending[part];
        self.form.op.apply(&rows.map(|row| &file[row]), outputs);
        if self.form.clamp_to_unit {
            clamp_to_unit(outputs, self.form.op.result);
        }
    }

    #[inline(always)]
    fn write_back(&self, wave: &mut Wave, half: usize, part: usize, active: u32) {
        let Some(Destination { register, words, shift, written, kept }) = self.destination else { return };
        for word in 0..words {
            let row = wave.row(register + word, half);
            let (row, result) = (&mut wave.vgpr.as_chunks_mut::<32>().0[row], &wave.pending[part].words[word]);
            if active == u32::MAX && written == u32::MAX {
                *row = *result;
                continue;
            }
            for lane in 0..32 {
                let merged = ((result[lane] << shift) & written) | (row[lane] & kept);
                row[lane] = if active & (1_u32 << lane) == 0 { row[lane] } else { merged };
            }
        }
    }
}

/// NaN becomes zero.
fn clamp_to_unit(outputs: &mut Outputs, kind: Kind) {
    let clamp = |value: f32| if value > 0.0 { value.min(1.0) } else { 0.0 };
    for word in &mut outputs.words[0] {
        *word = match kind {
            Kind::F16 => u32::from(f16::from_f32(clamp(widen(*word as u16))).to_bits()),
            _ => clamp(f32::from_bits(*word)).to_bits(),
        };
    }
}

fn together<const N: usize>(parts: [Lanewise; N]) -> Run {
    on_registers(move |wave| {
        let exec = wave.exec();
        run(&parts, wave, exec);
    })
}

/// Every part reads its sources before any part writes.
#[inline]
fn run<const N: usize>(parts: &[Lanewise; N], wave: &mut Wave, enabled: u64) {
    let mut flags = 0_u64;
    for half in 0..wave.lanes / 32 {
        let active = (enabled >> (32 * half)) as u32;
        if active == 0 {
            continue;
        }
        for part in 0..N {
            parts[part].compute(wave, half, part);
        }
        for part in 0..N {
            parts[part].write_back(wave, half, part, active);
        }
        flags |= u64::from(wave.pending[0].flags & active) << (32 * half);
    }
    if let Some(register) = parts[0].flags {
        wave.set_mask(register, flags);
    }
}
