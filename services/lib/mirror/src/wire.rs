//! The model's types as messages of `ullage.cache.v1`.

mod decision;
mod devices;
mod pods;
mod queues;
mod report;
mod scheduling_spec;
mod state;
mod storage;
mod unit;

use std::sync::Arc;

pub use self::{
    devices::{device_state, propose_devices, proposed_devices},
    unit::MAX_UNIT_BYTES,
};

/// A model type with a protobuf form.
pub trait Wire: Sized {
    /// The protobuf form.
    type Message;

    /// Converts to protobuf.
    fn to_wire(&self) -> Self::Message;

    /// Converts from protobuf.
    fn from_wire(message: Self::Message) -> Result<Self, Malformed>;
}

/// What is wrong with a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed message: {0}")]
pub struct Malformed(&'static str);

impl<T: Wire> Wire for Vec<T> {
    type Message = Vec<T::Message>;

    fn to_wire(&self) -> Self::Message {
        self.iter().map(T::to_wire).collect()
    }

    fn from_wire(messages: Self::Message) -> Result<Self, Malformed> {
        messages.into_iter().map(T::from_wire).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    type Message = Option<T::Message>;

    fn to_wire(&self) -> Self::Message {
        self.as_ref().map(T::to_wire)
    }

    fn from_wire(message: Self::Message) -> Result<Self, Malformed> {
        message.map(T::from_wire).transpose()
    }
}

impl<T: Wire> Wire for Arc<T> {
    type Message = T::Message;

    fn to_wire(&self) -> Self::Message {
        T::to_wire(self)
    }

    fn from_wire(message: Self::Message) -> Result<Self, Malformed> {
        T::from_wire(message).map(Arc::new)
    }
}

/// For a message that the model always has, and protobuf may leave out.
fn or_default<T: Wire<Message: Default>>(message: Option<T::Message>) -> Result<T, Malformed> {
    T::from_wire(message.unwrap_or_default())
}

/// Implements [`Wire`] for a struct whose fields each go to one of the message's, by name or `as` another. Those
/// under `copy` need no conversion, and those under `always` are messages.
macro_rules! wire {
    (
        $model:ty => $message:ty,
        convert { $($field:ident $(as $wire:ident)?),* }
        copy { $($plain:ident as $plain_wire:ident),* }
        always { $($inner:ident),* }
    ) => {
        impl Wire for $model {
            type Message = $message;

            fn to_wire(&self) -> $message {
                let mut message = <$message>::default();
                $(wire!(@field message, $field $($wire)?) = self.$field.to_wire();)*
                $(message.$plain_wire = self.$plain;)*
                $(message.$inner = Some(self.$inner.to_wire());)*
                message
            }

            fn from_wire(message: $message) -> Result<Self, Malformed> {
                Ok(Self {
                    $($field: Wire::from_wire(wire!(@field message, $field $($wire)?))?,)*
                    $($plain: message.$plain_wire,)*
                    $($inner: super::or_default(message.$inner)?,)*
                })
            }
        }
    };
    (@field $message:ident, $field:ident) => { $message.$field };
    (@field $message:ident, $field:ident $wire:ident) => { $message.$wire };
}
use wire;

impl Wire for ullage_model::Name {
    type Message = String;

    fn to_wire(&self) -> String {
        self.as_str().into()
    }

    fn from_wire(text: String) -> Result<Self, Malformed> {
        Ok(text.into())
    }
}
