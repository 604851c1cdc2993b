//! Turns the list of algorithms into [`Name`](super::Name) and [`Params`](super::Params).

/// A name that no algorithm has.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("there is no algorithm {0:?}: choose from {all}", all = super::Name::NAMES.join(", "))]
pub struct UnknownAlgorithm(pub String);

macro_rules! algorithms {
    ($($variant:ident: $module:ident = $name:literal,)*) => {
        $(pub mod $module;)*

        /// An algorithm, as users name it.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub enum Name {
            $(#[serde(rename = $name)] $variant,)*
        }

        /// Every algorithm's parameters: the `[control.<algorithm>]` tables.
        #[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Params {
            $(#[serde(rename = $name)] pub $module: $module::Params,)*
        }

        impl Name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            pub const NAMES: &[&str] = &[$($name),*];

            pub fn as_str(self) -> &'static str {
                Self::NAMES[self as usize]
            }

            /// See [`Design::SIGNAL`].
            pub fn signal(self) -> Option<Signal> {
                match self {
                    $(Self::$variant => <$module::Params as Design>::SIGNAL,)*
                }
            }

            /// See [`Design::WEIGHTS`].
            pub fn weights(self) -> Weights {
                match self {
                    $(Self::$variant => <$module::Params as Design>::WEIGHTS,)*
                }
            }

            /// See [`Design::marking`].
            pub fn marking(self, path: &Path) -> Marking {
                match self {
                    $(Self::$variant => <$module::Params as Design>::marking(path),)*
                }
            }
        }

        impl Params {
            /// See [`Design::start`].
            pub fn start(&self, name: Name, path: &Path, rate: Rate) -> Box<dyn Algorithm> {
                match name {
                    $(Name::$variant => self.$module.start(path, rate),)*
                }
            }

            /// See [`Design::published`].
            pub fn published(link_rate: Rate) -> Self {
                Self {
                    $($module: Design::published(link_rate),)*
                }
            }

            /// Reads the table of one algorithm, for a parent table that has other keys too.
            pub fn read_table<'de, M: serde::de::MapAccess<'de>>(
                &mut self,
                name: Name,
                parent: &mut M,
            ) -> Result<(), M::Error> {
                match name {
                    $(Name::$variant => self.$module = parent.next_value()?,)*
                }
                Ok(())
            }
        }
    };
}
pub(super) use algorithms;

impl std::str::FromStr for super::Name {
    type Err = UnknownAlgorithm;

    fn from_str(text: &str) -> Result<Self, UnknownAlgorithm> {
        let wanted = text.trim().to_lowercase().replace('_', "-");
        let found = Self::ALL.iter().find(|name| name.as_str() == wanted);
        found.copied().ok_or_else(|| UnknownAlgorithm(text.to_owned()))
    }
}

impl TryFrom<String> for super::Name {
    type Error = UnknownAlgorithm;

    fn try_from(text: String) -> Result<Self, UnknownAlgorithm> {
        text.parse()
    }
}

impl std::fmt::Display for super::Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.as_str())
    }
}
