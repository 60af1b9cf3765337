//! The 16×16×16 matrix instructions: D = A·B + C, with the four matrices spread over a wave's registers.
//!
//! The layouts are those printed by AMD's matrix instruction calculator, version 1.3.2
//! (<https://github.com/ROCm/amd_matrix_instruction_calculator>), with `--detail-instruction` for the architectures
//! `rdna3`, `rdna4` and `cdna3`. It gives each mapping in both directions. This file follows the one from elements to
//! registers, and the tests follow the other.

use half::{bf16, f16};

use crate::{
    ops::{Kind, Value},
    parse::{Line, Operand},
    program::{Run, fallible},
    settings::Family,
    source::Source,
    wave::Wave,
};

/// Each with the type of C and D, and the type of A and B.
const INSTRUCTIONS: &[(&str, Element, Element)] = &[
    ("v_wmma_f32_16x16x16_f16", Element::F32, Element::F16),
    ("v_wmma_f32_16x16x16_bf16", Element::F32, Element::BF16),
    ("v_wmma_f16_16x16x16_f16", Element::F16, Element::F16),
    ("v_wmma_bf16_16x16x16_bf16", Element::BF16, Element::BF16),
    ("v_mfma_f32_16x16x16_f16", Element::F32, Element::F16),
    ("v_mfma_f32_16x16x16_bf16", Element::F32, Element::BF16),
    // CDNA 2's names for the last two.
    ("v_mfma_f32_16x16x16f16", Element::F32, Element::F16),
    ("v_mfma_f32_16x16x16bf16_1k", Element::F32, Element::BF16),
];

#[derive(Clone, Copy, PartialEq)]
enum Element {
    F32,
    F16,
    BF16,
}

impl Element {
    fn kind(self) -> Kind {
        match self {
            Self::F32 => Kind::F32,
            Self::F16 => Kind::F16,
            Self::BF16 => Kind::BF16,
        }
    }

    #[inline(always)]
    fn read(self, word: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(word),
            Self::F16 => <f16 as Value>::decode(u64::from(word)),
            Self::BF16 => <bf16 as Value>::decode(u64::from(word)),
        }
    }

    /// `word` with the element at `shift` replaced.
    #[inline(always)]
    fn write(self, word: u32, shift: u32, value: f32) -> u32 {
        let bits = match self {
            Self::F32 => return value.to_bits(),
            Self::F16 => f16::from_f32(value).to_bits(),
            Self::BF16 => bf16::from_f32(value).to_bits(),
        };
        (word & !(0xffff_u32 << shift)) | (u32::from(bits) << shift)
    }
}

/// Sixteen elements in consecutive lanes of one register: a column of A, or a row of B, C or D.
#[derive(Clone, Copy)]
struct Strip {
    /// Counted from the operand's first register.
    register: usize,
    first_lane: usize,
    shift: u32,
}

impl Strip {
    /// Column `k` of A, or row `k` of B. RDNA3 also wants a copy in lanes 16 to 31.
    fn input(family: Family, k: usize) -> Self {
        let (register, first_lane) = match family {
            Family::Cdna => (k / 2 % 2, 16 * (k / 4)),
            Family::Rdna4 => (2 * (k / 8) + k / 2 % 2, 16 * (k / 4 % 2)),
            Family::Rdna2 | Family::Rdna3 => (k / 2, 0),
        };
        Self { register, first_lane, shift: 16 * (k as u32 % 2) }
    }

    /// Row `i` of C or D. RDNA3 gives a 16-bit element a register of its own, and `high` picks the half.
    fn accumulator(family: Family, element: Element, high: bool, i: usize) -> Self {
        let (register, first_lane, high) = match family {
            Family::Cdna => (i % 4, 16 * (i / 4), false),
            Family::Rdna4 if element == Element::F32 => (i % 8, 16 * (i / 8), false),
            Family::Rdna4 => (i / 2 % 4, 16 * (i / 8), i % 2 == 1),
            Family::Rdna2 | Family::Rdna3 => (i / 2, 16 * (i % 2), high),
        };
        Self { register, first_lane, shift: 16 * u32::from(high) }
    }

    fn start(self, wave: &Wave, operand: usize) -> usize {
        (operand + self.register) * wave.lanes + self.first_lane
    }

    #[inline(always)]
    fn read(self, wave: &Wave, operand: usize, element: Element) -> [f32; 16] {
        let words = &wave.vgpr[self.start(wave, operand)..][..16];
        std::array::from_fn(|lane| element.read(words[lane] >> self.shift))
    }
}

pub fn decode(line: &mut Line<'_>, family: Family) -> Option<Run> {
    let &(name, accumulator, input) = INSTRUCTIONS.iter().find(|entry| entry.0 == line.mnemonic)?;
    let input_registers = match (family, name.starts_with("v_mfma")) {
        (Family::Cdna, true) => 2,
        (Family::Rdna3, false) => 8,
        (Family::Rdna4, false) => 4,
        _ => return None,
    };
    let high = family == Family::Rdna3 && accumulator != Element::F32 && line.bits("op_sel", false)[2];
    let [d, a, b, c] = line.exactly::<4>()?;
    let registers = |operand: Operand| operand.vector().filter(|_| operand.count == input_registers);
    let multiply = Multiply {
        family,
        input,
        accumulator,
        input_strips: std::array::from_fn(|k| Strip::input(family, k)),
        accumulator_strips: std::array::from_fn(|i| Strip::accumulator(family, accumulator, high, i)),
        a: registers(a)?,
        b: registers(b)?,
        c: c.vector(),
        constant: Source::new(c, accumulator.kind())?,
        d: d.vector()?,
    };
    Some(fallible(move |wave, _| multiply.run(wave)))
}

struct Multiply {
    family: Family,
    input: Element,
    accumulator: Element,
    input_strips: [Strip; 16],
    accumulator_strips: [Strip; 16],
    a: usize,
    b: usize,
    /// `None` when every element of C is `constant`.
    c: Option<usize>,
    constant: Source,
    d: usize,
}

impl Multiply {
    fn run(&self, wave: &mut Wave) -> Result<(), String> {
        match wave.exec().count_ones() as usize {
            // The compiler may leave out the branch around a short block that no lane enters.
            0 => return Ok(()),
            active if active < wave.lanes => return Err("matrix instruction with inactive lanes".to_owned()),
            _ => {}
        }
        if self.family == Family::Rdna3 {
            for operand in [self.a, self.b] {
                let registers = wave.vgpr[operand * 32..][..8 * 32].as_chunks::<32>().0;
                if registers.iter().any(|register| register[..16] != register[16..]) {
                    return Err("matrix operand differs between the two halves of the wave".to_owned());
                }
            }
        }

        // a[k][i], b[k][j] and d[i][j].
        let a = self.input_strips.map(|strip| strip.read(wave, self.a, self.input));
        let b = self.input_strips.map(|strip| strip.read(wave, self.b, self.input));
        let mut d = match self.c {
            Some(c) => self.accumulator_strips.map(|strip| strip.read(wave, c, self.accumulator)),
            None => [[self.accumulator.read(self.constant.read(wave, 0)); 16]; 16],
        };
        for i in 0..16 {
            for k in 0..16 {
                for j in 0..16 {
                    // The product of two 16-bit floats is exact in F32, so fusing would change nothing.
                    d[i][j] += a[k][i] * b[k][j];
                }
            }
        }
        for (strip, row) in self.accumulator_strips.iter().zip(d) {
            let start = strip.start(wave, self.d);
            for (word, value) in wave.vgpr[start..][..16].iter_mut().zip(row) {
                *word = self.accumulator.write(*word, strip.shift, value);
            }
        }
        Ok(())
    }
}
