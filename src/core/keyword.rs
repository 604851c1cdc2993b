//! Enums that users spell as one word.

/// Defines an enum that parses from its keywords in any letter case, prints as them, and lists
/// them when given another word.
#[macro_export]
macro_rules! keyword_enum {
    ($(#[$meta:meta])* $vis:vis enum $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $keyword:literal $(| $alias:literal)?),+ $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, ::serde::Serialize, ::serde::Deserialize)]
        #[serde(try_from = "String")]
        $vis enum $name {
            $($(#[$variant_meta])* #[serde(rename = $keyword)] $variant),+
        }

        impl ::std::fmt::Display for $name {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                f.pad(match self { $(Self::$variant => $keyword),+ })
            }
        }

        impl ::std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> ::std::result::Result<Self, String> {
                match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
                    $($keyword $(| $alias)? => Ok(Self::$variant),)+
                    _ => Err(format!("unknown value `{text}`; allowed: {}", [$($keyword),+].join(", "))),
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> ::std::result::Result<Self, String> {
                text.parse()
            }
        }
    };
}
