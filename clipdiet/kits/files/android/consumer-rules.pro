# The native code finds these by their names.
-keep class clipdiet.kit.** { *; }
