// swift-tools-version:5.9
import PackageDescription

let package = Package(
    name: "Clipdiet",
    platforms: [.iOS(.v17), .macOS(.v14)],
    products: [.library(name: "Clipdiet", targets: ["Clipdiet"])],
    targets: [
        .target(name: "CClipdiet"),
        .target(
            name: "Clipdiet",
            dependencies: ["CClipdiet"],
            resources: [.copy("Model"), .copy("PrivacyInfo.xcprivacy")]
        ),
    ]
)
