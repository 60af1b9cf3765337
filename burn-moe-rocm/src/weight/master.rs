//! A parameter that is trained in another form than it is stored in.

use burn::module::{Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Device, Tensor};

type Change<const D: usize> = fn(Tensor<D>) -> Tensor<D>;

/// A parameter that takes a form which suits an optimiser when it becomes trainable, and leaves it in
/// [`valid`](Module::valid). Records hold it in the form that it is used in.
#[derive(Clone, Debug)]
pub struct Master<const D: usize> {
    param: Param<Tensor<D>>,
    to_trained: Change<D>,
    to_used: Change<D>,
    is_trained: bool,
}

impl<const D: usize> Master<D> {
    /// A parameter that is trained as `to_trained` of its values, which `to_used` undoes.
    pub fn new(param: Param<Tensor<D>>, to_trained: Change<D>, to_used: Change<D>) -> Self {
        let master = Self { param, to_trained, to_used, is_trained: false };
        // A lazy one starts to track gradients by itself.
        if !master.param.is_initialized() && master.param.lazy_device().is_autodiff() {
            return master.changed(|param| param.init_mapper(to_trained)).with_form(true);
        }
        master
    }

    /// A parameter that is trained as F32 if it is narrower, since small updates would round to nothing.
    pub(super) fn widening(param: Param<Tensor<D>>) -> Self {
        Self::new(param, crate::composable::widen, |values| values)
    }

    /// The values, in the form that they are used in.
    pub fn val(&self) -> Tensor<D> {
        if self.is_trained { (self.to_used)(self.param.val()) } else { self.param.val() }
    }

    /// The parameter, in whichever form it has now.
    pub fn param(&self) -> &Param<Tensor<D>> {
        &self.param
    }

    pub(super) fn changed(self, change: impl FnOnce(Param<Tensor<D>>) -> Param<Tensor<D>>) -> Self {
        Self { param: change(self.param), ..self }
    }

    /// Says which form the values have, and has records converted to and from it.
    fn with_form(self, is_trained: bool) -> Self {
        let [load, save]: [Change<D>; 2] = if is_trained { [self.to_trained, self.to_used] } else { [|it| it; 2] };
        let detached = move |values| load(values).detach();
        Self { is_trained, ..self.changed(|param| param.load_mapper(detached).save_mapper(save)) }
    }

    fn is_trainable(&self) -> bool {
        self.param.is_initialized() && self.param.base().is_require_grad()
    }

    /// Applies `change`, and takes the trained form if that has made the parameter trainable.
    fn settled(self, change: impl FnOnce(Param<Tensor<D>>) -> Param<Tensor<D>>) -> Self {
        let was_trainable = self.is_trainable();
        let master @ Self { to_trained, .. } = self.changed(change);
        // Mapping a parameter would drop an adapter of Burn's own.
        if master.is_trained || was_trainable || !master.is_trainable() || master.param.adapter().is_some() {
            return master;
        }
        let leaf = |values: Tensor<D>| to_trained(values.set_require_grad(false)).detach().require_grad();
        master.changed(|param| param.map(leaf)).with_form(true)
    }
}

impl<const D: usize> Module for Master<D> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.param.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.settled(|param| Module::map(param, mapper))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.param.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        self.changed(|param| param.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        self.changed(|param| param.to_device(device))
    }

    fn train(self) -> Self {
        self.settled(Module::train)
    }

    fn valid(&self) -> Self {
        let master = self.clone().changed(|param| param.valid());
        if !self.is_trained || self.param.adapter().is_some() {
            return master;
        }
        master.changed(|param| param.map(self.to_used)).with_form(false)
    }

    fn materialize(self) -> Self {
        self.changed(Module::materialize)
    }
}

impl<const D: usize> ModuleDisplayDefault for Master<D> {
    fn content(&self, content: Content) -> Option<Content> {
        self.param.content(content)
    }
}

impl<const D: usize> ModuleDisplay for Master<D> {}
