//! What a record must say about a weight besides its values.
//!
//! Burn's records check only shapes, which tell neither a square matrix's layout nor one packed
//! encoding from another. So a weight saves a tag of I32 numbers beside its values:
//! `[version, packing, layout, value dtype]`, and for packed values also
//! `[experts, out, in, bits, group, scale dtype, zeros, shuffled]`, of which only integers use the last five,
//! and FP8 the group.
//!
//! Packing 0 is a plain float tensor, whose dtype the record itself holds; 1 is integers; −1 is FP8; and from 2 on
//! it indexes [`Encoding::BLOCKS`]. The others index [`LAYOUTS`] and [`DTYPES`], which may only grow.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor, Param, ParamId,
};
use burn::tensor::{DType, Device, Int, Tensor};

use crate::{Encoding, Error, Integers, Layout, Result};

const VERSION: i32 = 1;
const PLAIN: i32 = 0;
const INTEGERS: i32 = 1;
const FP8: i32 = -1;
const FIRST_BLOCK: i32 = 2;
const LAYOUTS: [Layout; 2] = [Layout::OutIn, Layout::InOut];
const DTYPES: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];

/// A module whose one parameter is the tag. It is made on the host when asked for, so it is on no device.
#[derive(Clone, Debug)]
pub(super) struct Format {
    pub layout: Layout,
    pub dtype: DType,
    /// The encoding and shape of packed values.
    pub packed: Option<(Encoding, [usize; 3])>,
    /// A loaded tag that means nothing to this version. Loading cannot fail, so the next use does.
    unknown: Option<Vec<i32>>,
    id: ParamId,
}

impl Format {
    pub fn new(layout: Layout, dtype: DType) -> Self {
        Self { layout, dtype, packed: None, unknown: None, id: ParamId::new() }
    }

    pub fn packed(encoding: Encoding, shape: [usize; 3], dtype: DType) -> Self {
        Self { packed: Some((encoding, shape)), ..Self::new(Layout::OutIn, dtype) }
    }

    pub fn check(&self) -> Result<()> {
        if let Some(tag) = &self.unknown {
            return Err(Error::Weight(format!("its record has the format tag {tag:?}, from a newer burn-moe")));
        }
        if !DTYPES.contains(&self.dtype) {
            return Err(Error::Weight(format!("its value dtype is {}, not a float", self.dtype.name())));
        }
        Ok(())
    }

    fn tag(&self) -> Param<Tensor<1, Int>> {
        let mut known = vec![VERSION, PLAIN, code(&LAYOUTS, self.layout), code(&DTYPES, self.dtype)];
        if let Some((encoding, shape)) = self.packed {
            known.extend(shape.map(|size| size as i32));
            if let Encoding::Integers(Integers { bits, group, scales, zeros, shuffled }) = encoding {
                known[1] = INTEGERS;
                known.extend([bits as i32, group as i32, code(&DTYPES, scales), zeros.into(), shuffled.into()]);
            } else if let Encoding::Fp8 { group } = encoding {
                known[1] = FP8;
                known.extend([0, group as i32, 0, 0, 0]);
            } else {
                known[1] = FIRST_BLOCK + code(Encoding::BLOCKS, encoding);
                known.extend([0; 5]);
            }
        }
        let tag = self.unknown.as_deref().unwrap_or(&known);
        Param::initialized(self.id, Tensor::from_data(tag, (&Device::flex(), DType::I32)))
    }
}

fn code<T: PartialEq>(table: &[T], value: T) -> i32 {
    table.iter().position(|entry| *entry == value).map_or(-1, |index| index as i32)
}

pub(super) fn parse(tag: &[i32]) -> Option<Format> {
    let (&[VERSION, packing, layout, dtype], rest) = tag.split_first_chunk()? else { return None };
    let (layout, dtype) = (*LAYOUTS.get(layout as usize)?, *DTYPES.get(dtype as usize)?);
    if packing == PLAIN {
        return rest.is_empty().then(|| Format::new(layout, dtype));
    }
    let (shape, rest) = rest.split_first_chunk().filter(|_| layout == Layout::OutIn)?;
    let encoding = match (packing, rest) {
        (INTEGERS, &[bits, group, scales, zeros @ 0..=1, shuffled @ 0..=1]) => {
            let format = Integers::new(bits as usize, group as usize, *DTYPES.get(scales as usize)?);
            Encoding::Integers(format.with_zeros(zeros == 1).shuffled(shuffled == 1))
        }
        (FP8, &[0, group, 0, 0, 0]) => Encoding::Fp8 { group: group as usize },
        (FIRST_BLOCK.., [0, 0, 0, 0, 0]) => *Encoding::BLOCKS.get((packing - FIRST_BLOCK) as usize)?,
        _ => return None,
    };
    Some(Format::packed(encoding, shape.map(|size| size as u32 as usize), dtype))
}

impl Module for Format {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.visit_int(&self.tag());
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let mapped = mapper.map_int(self.tag());
        let tag: Vec<i32> = mapped.val().into_data().iter().collect();
        match parse(&tag) {
            Some(format) => Self { id: mapped.id, ..format },
            None => Self { unknown: Some(tag), ..self },
        }
    }

    /// The values of a packed weight, whose words Burn does not count.
    fn num_params(&self) -> usize {
        self.packed.map_or(0, |(_, shape)| shape.iter().product())
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for Format {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&format!("{:?} as {}", self.layout, self.dtype.name())).optional()
    }
}

impl ModuleDisplay for Format {}
