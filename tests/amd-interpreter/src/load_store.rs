//! Loads, stores and atomics on global, shared and scratch memory.

use crate::{
    ops::{self, Kind},
    parse::{Base, Field, Line, Operand},
    program::{Run, Spaces, fallible},
    settings::Family,
    source::Source,
    wave::{NULL, Wave, lanes_in},
};

/// The words of a mnemonic that give a size, with the bytes moved and whether a load extends the sign.
const SIZES: &[(&[&str], usize, bool)] = &[
    (&["b8", "u8", "byte", "ubyte"], 1, false),
    (&["i8", "sbyte"], 1, true),
    (&["b16", "u16", "short", "ushort"], 2, false),
    (&["i16", "sshort"], 2, true),
    (&["b32", "dword"], 4, false),
    (&["b64", "dwordx2"], 8, false),
    (&["b96", "dwordx3"], 12, false),
    (&["b128", "dwordx4"], 16, false),
    (&["b256", "dwordx8"], 32, false),
    (&["b512", "dwordx16"], 64, false),
];

fn size(word: &str) -> Option<(usize, bool)> {
    SIZES.iter().find(|(words, _, _)| words.contains(&word)).map(|&(_, bytes, signed)| (bytes, signed))
}

/// Caches are not modelled. Whether an atomic returns a value is also plain from its operands.
fn ignore_cache_policy(line: &mut Line<'_>) {
    line.modifiers.retain(|&(name, _)| !matches!(name, "glc" | "slc" | "dlc" | "sc0" | "sc1" | "nt" | "th" | "scope"));
}

/// Up to four bytes as a register's value.
#[inline(always)]
fn word(bytes: &[u8], signed: bool) -> u32 {
    let mut word = [0; 4];
    word[..bytes.len()].copy_from_slice(bytes);
    let (word, unused) = (u32::from_le_bytes(word), 32 - 8 * bytes.len());
    if signed { (((word << unused) as i32) >> unused) as u32 } else { word }
}

pub fn decode_scalar_load(line: &mut Line<'_>) -> Option<Run> {
    ignore_cache_policy(line);
    let (bytes, signed) = size(line.mnemonic.strip_prefix("s_load_")?)?;
    let [destination, base, index] = line.exactly::<3>()?;
    let Base::Scalar(base) = base.base else { return None };
    let destination = destination.scalar_destination()?;
    let offset = line.number("offset").unwrap_or(0);
    let (index, offset) = match index.base {
        Base::Integer(constant) => (NULL, offset + constant),
        Base::Scalar(register) => (register, offset),
        _ => return None,
    };
    // The hardware ignores the low bits of the address.
    let aligned = !(bytes.min(4) as u64 - 1);
    Some(fallible(move |wave, spaces| {
        let address = wave.pair(base).wrapping_add(u64::from(wave.sgpr[index])).wrapping_add_signed(offset);
        let mut data = [0; 64];
        spaces.global.scalar_load(address & aligned, &mut data[..bytes])?;
        for (register, chunk) in wave.sgpr[destination..].iter_mut().zip(data[..bytes].chunks(4)) {
            *register = word(chunk, signed);
        }
        Ok(())
    }))
}

pub fn decode(line: &mut Line<'_>, family: Family) -> Option<Run> {
    ignore_cache_policy(line);
    let (prefix, name) = line.mnemonic.split_once('_')?;
    let mut data = line.operands.clone();
    let shape = Shape::parse(name);
    let returns = match &shape {
        Some(shape) => !shape.store,
        None if prefix == "ds" => name.contains("_rtn"),
        None => data.len() == 4,
    };
    let address = Address::take(line, prefix, &mut data, usize::from(returns), family)?;
    match shape {
        Some(shape) => transfer(line, shape, address, &data),
        None => atomic(&name.trim_start_matches("atomic_").replace("_rtn", ""), returns, address, &data),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Space {
    Global,
    Shared,
    Scratch,
}

/// The sum of a vector register, a scalar register and a constant. In global memory one of the registers is a pair.
struct Address {
    space: Space,
    vector: Option<usize>,
    vector_is_pair: bool,
    scalar: usize,
    offset: i64,
}

impl Address {
    /// Takes the address out of `operands`, leaving the data. Its vector part follows the `results`.
    fn take(
        line: &mut Line<'_>,
        prefix: &str,
        operands: &mut Vec<Operand>,
        results: usize,
        family: Family,
    ) -> Option<Self> {
        let (space, vector_at, scalar) = match prefix {
            "ds" => (Space::Shared, results, Base::Off),
            "global" => (Space::Global, results, operands.pop()?.base),
            "scratch" => (Space::Scratch, results, operands.pop()?.base),
            // Data, vector offset, descriptor, scalar offset. The descriptor can only be the one for scratch.
            "buffer" if matches!(family, Family::Rdna2 | Family::Cdna) => {
                let scalar = operands.pop()?.base;
                operands.pop()?;
                line.flag("offen");
                (Space::Scratch, 1, (scalar == Base::Integer(0)).then_some(Base::Off)?)
            }
            _ => return None,
        };
        let vector = *operands.get(vector_at)?;
        operands.remove(vector_at);
        let scalar = match scalar {
            Base::Scalar(register) => register,
            Base::Off => NULL,
            _ => return None,
        };
        let offset = line.number("offset").unwrap_or(0);
        Some(Self { space, vector: vector.vector(), vector_is_pair: vector.count == 2, scalar, offset })
    }

    /// The part that is the same in every lane. Only the low 32 bits count outside global memory.
    fn uniform(&self, wave: &Wave) -> u64 {
        wave.pair(self.scalar).wrapping_add_signed(self.offset)
    }

    #[inline(always)]
    fn varying(&self, wave: &Wave, lane: usize) -> u64 {
        let Some(register) = self.vector else { return 0 };
        let high = if self.vector_is_pair { wave.get(register + 1, lane) } else { 0 };
        u64::from(wave.get(register, lane)) | (u64::from(high) << 32)
    }
}

/// What the mnemonic of a load or a store says, such as `load_2addr_stride64_b32` or `store_short_d16_hi`.
#[derive(Clone, Copy, Default)]
struct Shape {
    store: bool,
    bytes: usize,
    signed: bool,
    /// The half of the register that a `d16` form uses.
    half: Option<Field>,
    /// For the forms with two addresses, the unit of their offsets in elements.
    stride: Option<usize>,
}

impl Shape {
    fn parse(name: &str) -> Option<Self> {
        let (verb, rest) = name.split_once('_')?;
        let (store, stride) = match verb {
            "load" | "read" => (false, None),
            "read2" => (false, Some(1)),
            "read2st64" => (false, Some(64)),
            "store" | "write" => (true, None),
            "write2" => (true, Some(1)),
            "write2st64" => (true, Some(64)),
            _ => return None,
        };
        let mut shape = Self { store, stride, ..Self::default() };
        for word in rest.split('_') {
            match word {
                "d16" => shape.half = Some(Field::LOW),
                "hi" => shape.half = Some(Field::HIGH),
                "2addr" => shape.stride = Some(1),
                "stride64" => shape.stride = Some(64),
                _ => (shape.bytes, shape.signed) = size(word)?,
            }
        }
        Some(shape)
    }
}

struct Transfer {
    shape: Shape,
    address: Address,
    /// The further offset and the first register of each element: one, or two for the forms with two addresses.
    elements: Vec<(u64, usize)>,
}

fn transfer(line: &mut Line<'_>, shape: Shape, address: Address, data: &[Operand]) -> Option<Run> {
    let first = data.first()?.vector()?;
    let elements = match shape.stride {
        None => vec![(0, first)],
        Some(stride) => {
            let second = if shape.store { data.get(1)?.vector()? } else { first + shape.bytes / 4 };
            let mut offset = |name: &str| line.number(name).unwrap_or(0) as u64 * (stride * shape.bytes) as u64;
            vec![(offset("offset0"), first), (offset("offset1"), second)]
        }
    };
    // RDNA3 and later may name the half as an operand as well.
    if data.iter().any(|operand| operand.field == Field::HIGH) && shape.half != Some(Field::HIGH) {
        return None;
    }
    let transfer = Transfer { shape, address, elements };
    Some(match shape.bytes {
        1 => transfer.sized::<1>(),
        2 => transfer.sized::<2>(),
        4 => transfer.sized::<4>(),
        8 => transfer.sized::<8>(),
        12 => transfer.sized::<12>(),
        16 => transfer.sized::<16>(),
        _ => return None,
    })
}

impl Transfer {
    /// A constant size turns every copy into a move or two.
    fn sized<const BYTES: usize>(self) -> Run {
        fallible(move |wave, spaces| {
            let uniform = self.address.uniform(wave);
            for lane in lanes_in(wave.exec()) {
                // Read once, because the first element of a load may overwrite the address.
                let base = uniform.wrapping_add(self.address.varying(wave, lane));
                for &(offset, register) in &self.elements {
                    let address = base.wrapping_add(offset);
                    let moved = if self.shape.store {
                        self.store::<BYTES>(wave, spaces, lane, address, register)
                    } else {
                        self.load::<BYTES>(wave, spaces, lane, address, register)
                    };
                    moved.map_err(|cause| in_lane(lane, &cause))?;
                }
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn load<const BYTES: usize>(
        &self,
        wave: &mut Wave,
        spaces: &mut Spaces,
        lane: usize,
        address: u64,
        register: usize,
    ) -> Result<(), String> {
        let data: [u8; BYTES] = match self.address.space {
            Space::Global => spaces.global.load(address)?,
            Space::Shared => spaces.shared.load(address as u32)?,
            Space::Scratch => *scratch::<BYTES>(wave, lane, address as u32)?,
        };
        for (index, chunk) in data.chunks(4).enumerate() {
            let mut value = word(chunk, self.shape.signed);
            if let Some(half) = self.shape.half {
                value = ((value << half.offset) & half.mask()) | (wave.get(register, lane) & !half.mask());
            }
            wave.set(register + index, lane, value);
        }
        Ok(())
    }

    #[inline(always)]
    fn store<const BYTES: usize>(
        &self,
        wave: &mut Wave,
        spaces: &mut Spaces,
        lane: usize,
        address: u64,
        register: usize,
    ) -> Result<(), String> {
        let shift = self.shape.half.map_or(0, |half| half.offset);
        let mut data = [0; BYTES];
        for (index, chunk) in data.chunks_mut(4).enumerate() {
            chunk.copy_from_slice(&(wave.get(register + index, lane) >> shift).to_le_bytes()[..BYTES.min(4)]);
        }
        match self.address.space {
            Space::Global => spaces.global.store(address, data),
            Space::Shared => spaces.shared.store(address as u32, data),
            Space::Scratch => scratch::<BYTES>(wave, lane, address as u32).map(|bytes| *bytes = data),
        }
    }
}

fn scratch<const BYTES: usize>(wave: &mut Wave, lane: usize, address: u32) -> Result<&mut [u8; BYTES], String> {
    let size = wave.scratch.len() / wave.lanes;
    let own = &mut wave.scratch[lane * size..(lane + 1) * size];
    own.get_mut(address as usize..)
        .and_then(|rest| rest.first_chunk_mut::<BYTES>())
        .ok_or_else(|| format!("scratch access out of bounds: {BYTES} bytes at offset {address}, of {size} in all"))
}

fn atomic(name: &str, returns: bool, address: Address, data: &[Operand]) -> Option<Run> {
    let op = ops::atomic(name).filter(|_| address.space != Space::Scratch)?;
    let wide = op.result == Kind::B64;
    let destination = if returns { Some(data.first()?.vector()?) } else { None };
    // The two values of a compare-and-swap are two operands in shared memory, but one range in global memory.
    let values: Vec<Operand> = match (&data[usize::from(returns)..], op.sources.len()) {
        (&[both], 3) => {
            let first = Operand { count: both.count / 2, ..both };
            vec![first, Operand { base: Base::Vector(both.vector()? + first.count), ..first }]
        }
        (values, _) => values.to_vec(),
    };
    let values = Source::words(&values, &op.sources[1..])?;
    Some(fallible(move |wave, spaces| {
        let uniform = address.uniform(wave);
        for lane in lanes_in(wave.exec()) {
            let mut bits = [0_u64; 2];
            for &(slot, ref source) in &values {
                bits[slot / 2] |= u64::from(source.read(wave, lane)) << (32 * (slot % 2));
            }
            let change = |old: u64| (op.lane)([old, bits[0], bits[1]]).0;
            let at = uniform.wrapping_add(address.varying(wave, lane));
            let old = match address.space {
                Space::Shared => spaces.shared.update(at as u32, wide, change),
                _ => spaces.global.update(at, wide, change),
            };
            let old = old.map_err(|cause| in_lane(lane, &cause))?;
            let Some(register) = destination else { continue };
            wave.set(register, lane, old as u32);
            if wide {
                wave.set(register + 1, lane, (old >> 32) as u32);
            }
        }
        Ok(())
    }))
}

#[cold]
fn in_lane(lane: usize, cause: &str) -> String {
    format!("lane {lane}: {cause}")
}
