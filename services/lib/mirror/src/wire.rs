//! The model's types as messages of `ullage.cache.v1`.

mod decision;
mod report;
mod state;
mod template;
mod unit;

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

/// For the fields that protobuf may leave out.
fn optional<T: Wire>(message: Option<T::Message>) -> Result<Option<T>, Malformed> {
    message.map(T::from_wire).transpose()
}

impl Wire for ullage_model::Name {
    type Message = String;

    fn to_wire(&self) -> String {
        self.as_str().into()
    }

    fn from_wire(text: String) -> Result<Self, Malformed> {
        Ok(text.into())
    }
}
